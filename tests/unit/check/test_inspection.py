"""What the agent reads, from files laid out as the kernel and pip lay them out."""

import os
import sys

from sshlaunch.node.prepare.inspection import read_container, read_python, read_rdma_ports


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_rdma_ports(tmp_path):
    up = {"state": "4: ACTIVE\n", "rate": "200 Gb/sec (4X HDR)\n", "link_layer": "InfiniBand\n"}
    write(tmp_path / "mlx5_0/ports/1", up)
    write(tmp_path / "mlx5_1/ports/2", {"state": "1: DOWN\n", "link_layer": "Ethernet\n"})
    assert read_rdma_ports(str(tmp_path)) == [
        {"name": "mlx5_0:1", "state": "ACTIVE", "rate": "200", "layer": "InfiniBand"},
        {"name": "mlx5_1:2", "state": "DOWN", "rate": "", "layer": "Ethernet"},
    ]


def test_versions_are_read_without_importing_torch(tmp_path):
    files = {
        "torch/__init__.py": "raise SystemExit",
        "torch/version.py": "__version__ = '2.13.0+cu130'\ncuda: Optional[str] = '13.0'\n",
        "nvidia_nccl_cu13-2.28.9.dist-info/METADATA": "",
    }
    write(tmp_path / "site", files)
    (tmp_path / "python").symlink_to(os.path.realpath(sys.executable))
    found = read_python(str(tmp_path / "python"), {"PYTHONPATH": str(tmp_path / "site")}, "/")
    assert found == {"python_version": sys.version.split()[0], "cuda": "13.0", "nccl": "2.28.9"}


def test_only_paths_and_nccl_settings_of_process_1_leave_the_node(tmp_path):
    (tmp_path / "conda").mkdir()
    (tmp_path / "alias").symlink_to("/usr/bin")
    variables = [
        f"PATH={tmp_path}/conda:{tmp_path}/gone:{tmp_path}/alias:/usr/sbin:/usr/bin",
        *("NCCL_IB_HCA=mlx5", "NCCL_DEBUG=WARN", "NCCL_VERSION=2.28", "UCX_TLS=rc", "HF_TOKEN=x"),
    ]
    write(tmp_path, {"comm": "bash\n", "environ": "\0".join(variables)})
    assert read_container(str(tmp_path), {"PATH": "/usr/bin", "NCCL_DEBUG": "INFO"}) == {
        "container": True,
        "lacking": {"PATH": f"{tmp_path}/conda", "NCCL_IB_HCA": "mlx5", "UCX_TLS": None},
    }


def test_an_unreadable_process_1_does_not_pass_for_a_sound_one(tmp_path):
    write(tmp_path, {"comm": "sshd\n"})
    assert read_container(str(tmp_path), {}) == {"container": True}
