"""Nodes as people have them: other shells, old Pythons, containers, conda."""

import json
import os
import shutil
import sys

import pytest

from tests.harness.launcher import require
from tests.harness.nvidia import Gpus
from tests.harness.pythons import hide_system_python, old_python

SECRET = "s3cr3t-'\"$x\nvalue"


@pytest.mark.parametrize(
    ("shell", "rc"),
    [
        ("bash", ".bashrc"),
        ("zsh", ".zshenv"),
        ("tcsh", ".cshrc"),
        ("fish", ".config/fish/config.fish"),
    ],
)
def test_any_login_shell_with_a_banner(make_lab, shell, rc):
    lab = make_lab(1)
    lab.cluster.set_shell("node1", require(shutil.which(shell), shell))
    lab.cluster.path("node1", rc).parent.mkdir(parents=True, exist_ok=True)
    lab.cluster.path("node1", rc).write_text("echo Welcome; printf 'no newline \\377'\n")
    assert lab.run("printf", "%s\\n", "it's $HOME!").stdout == "[node1:0] it's $HOME!\n"


def test_the_agent_and_the_hook_run_under_python_38_found_only_in_opt_conda(make_lab):
    python = old_python()
    lab = make_lab(2, visible=[os.path.dirname(os.path.dirname(python))])
    for name in lab.cluster.names:
        hide_system_python(lab, name)
        lab.cluster.path(name, "/opt/conda/bin").mkdir(parents=True)
        lab.cluster.path(name, "/opt/conda/bin/python").symlink_to(python)
    lab.write("job.py", "import os\nprint(os.readlink(f'/proc/{os.getppid()}/exe'))\n1 / 0")
    words = ["--python", "/opt/conda/bin/python", "--per-rank", "--sync", "--setup", "true"]
    job = lab.detach(*words, "job.py")
    assert "raised ZeroDivisionError" in lab.call("wait", job, status=1).stderr
    assert lab.call("logs", job).lines[0] == os.path.realpath(python)


def test_a_node_without_python_is_refused(make_lab):
    lab = make_lab(1)
    hide_system_python(lab, "node1")
    lab.cluster.run("node1", ["mount", "-t", "tmpfs", "none", f"{sys.prefix}/bin"], check=True)
    assert "found no Python 3.8 or later" in lab.run("true", status=125).stderr


def test_the_python_that_has_torch_is_chosen_and_leads_the_path(lab):
    lab.cluster.run("head", [sys.executable, "-m", "venv", "--without-pip", "empty"], check=True)
    job = lab.run("-c", "which python torchrun", env={"VIRTUAL_ENV": lab.folder / "empty"})
    assert set(job.lines) == {f"{sys.prefix}/bin/python", f"{sys.prefix}/bin/torchrun"}
    lab.write("train.py", "")
    refused = lab.run("--python", lab.folder / "empty/bin/python", "train.py", status=125)
    assert "has no torch" in refused.stderr


def test_variables_arrive_intact_and_their_values_are_never_shown(lab):
    lab.cluster.path("head", "/tmp/only-here").mkdir()
    env = {
        "WANDB_PROJECT": SECRET,
        "HF_TOKEN": "hf_s3cr3t",
        "WANDB_API_KEY": "named-s3cr3t",
        "CUDA_VISIBLE_DEVICES": "3",
        "HF_HOME": "/tmp/only-here",
        "PYTHONPATH": f"/tmp/only-here:{lab.folder}",
    }
    lab.write(
        "job.py",
        """
        import json, os, pathlib, time
        pathlib.Path("/tmp/env").write_text(json.dumps(dict(os.environ)))
        print("ready")
        time.sleep(600)
        """,
    )
    launch = lab.run(
        "-d", "--max-restarts", "1", "-x", "WANDB_API_KEY", "--per-rank", "job.py", env=env
    )
    job = launch.stdout.strip()
    lab.until_logged(job, "ready", 2)
    seen = json.loads(lab.cluster.path("node2", "/tmp/env").read_text())
    assert (seen["WANDB_PROJECT"], seen["WANDB_API_KEY"]) == (SECRET, "named-s3cr3t")
    assert not {"HF_TOKEN", "CUDA_VISIBLE_DEVICES", "HF_HOME"} & set(seen)
    assert seen["PYTHONPATH"].split(":")[1:] == [str(lab.folder)]
    assert all(name in launch.stderr for name in env if name != "WANDB_API_KEY")
    hosts = ["head", *lab.cluster.names]
    assert "s3cr3t" not in launch.stderr + str([lab.cluster.processes(name) for name in hosts])
    for name in hosts:
        stored = lab.cluster.run(name, ["grep", "-rl", "s3cr3t", "/var/tmp", "/home"])
        assert stored.stdout.count("\n") == (name == "head")  # its record has WANDB_PROJECT
        assert lab.cluster.run(name, ["grep", "-rE", "(hf_|named-)s3cr3t", "/home"]).stdout == ""


def test_the_order_of_precedence(lab):
    names = [f"NCCL_{number}" for number in range(6)]
    lab.cluster.path("node1", ".bashrc").write_text(f"export {'=node '.join(names)}=node\n")
    lab.write("env", "".join(f"{name}=file\n" for name in names[2:]))
    own = {"host": "node1", "env": dict.fromkeys(names[4:], "host"), "setup": "export NCCL_5=setup"}
    lab.hosts = ["-H", lab.write("hosts.yaml", f"hosts:\n  - {json.dumps(own)}\n")]
    flags = [word for name in names[3:] for word in ("-x", f"{name}=flag")]
    forwarded = dict.fromkeys(names[1:], "forwarded")
    job = lab.run("--env-file", "env", *flags, "printenv", *names, env=forwarded)
    assert job.lines == ["node", "forwarded", "file", "flag", "host", "setup"]


def test_setup_runs_once_a_node_and_the_job_gets_the_python_that_it_leaves(lab):
    lab.cluster.run("head", [sys.executable, "-m", "venv", "--without-pip", "own"], check=True)
    lab.write("job.py", "import sys; print(sys.prefix)")
    lab.cluster.path("node1", ".bash_profile").write_text(f"source {lab.folder}/own/bin/activate")
    setup = "source own/bin/activate; hostname >> ran; sleep 600 &"
    job = lab.run("--setup", setup, "--per-rank", "--nproc-per-node", "2", "job.py")
    assert job.lines == [str(lab.folder / "own")] * 4
    assert sorted((lab.folder / "ran").read_text().split()) == ["node1", "node2"]
    lab.assert_nothing_left()


def test_soft_limits_are_raised(lab):
    lab.cluster.path("node1", ".bashrc").write_text("ulimit -Sl 64; ulimit -Sn 256\n")
    job = lab.run("-c", '[ "$(ulimit -Sl -Sn)" = "$(ulimit -Hl -Hn)" ] && echo raised')
    assert job.lines == ["raised"] * 2


def test_a_home_folder_maps_to_the_nodes_home(lab):
    lab.cluster.add_user("kim")
    for name, home in [("head", "lab"), ("node1", "lab"), ("node2", "kim")]:
        lab.cluster.path(name, f"/home/{home}/proj").mkdir()
        lab.cluster.path(name, f"/home/{home}/proj/job.sh").write_text("pwd")
    keys = lab.cluster.path("node2", "/home/kim/.ssh/authorized_keys")
    keys.write_text(lab.cluster.path("node2", ".ssh/authorized_keys").read_text())
    words = ["run", "--rank-order", "hostfile", "-w"]
    first = lab.call(*words, "node1,kim@node2", "job.sh", cwd="/home/lab/proj")
    assert sorted(first.lines) == ["/home/kim/proj", "/home/lab/proj"]
    assert "warning" not in first.stderr


def test_a_shared_folder_needs_no_warning_when_rank_0_moves(lab):
    for hosts in ("node1,node2", "node2,node1"):
        job = lab.call("run", "--rank-order", "hostfile", "-w", hosts, "true")
    assert "warning" not in job.stderr


def test_what_the_setup_does_to_its_shell_reaches_the_job_and_a_restart(lab):
    shown = "$(umask) $(ulimit -n) $(ulimit -Hc) $(ulimit -f) $(nice) $(nproc) $PWD"
    lab.write("sub/job.sh", f"greet {shown}; false")
    setup = "umask 002; ulimit -n 99 -c 7 -f 9; cd sub; greet() { echo $*; }; export -f greet"
    setup += f"; renice 19 $$; taskset -cp {min(os.sched_getaffinity(0))} $$"
    job = lab.call("run", "-w", "node1", "--max-restarts=1", "--setup", setup, "job.sh", status=1)
    assert job.lines == [f"0002 99 7 9 19 1 {lab.folder}/sub"] * 2
    find = ["find", "/var/tmp/sshlaunch-0", "-type", "f", "-perm", "/077"]
    assert lab.cluster.run("node1", find, check=True).stdout == ""


def test_every_way_to_launch_applies_the_checks(lab):
    words = ["-w", f"node1,{lab.cluster.address('node1')}", lab.write("job.sh", "conda activate x")]
    for mode in (["run"], ["run", "--detach"], ["run", "--dry-run"], ["submit"]):
        said = lab.call(*mode, *words, status=125).stderr
        assert "--allow activation" in said and "--allow same-machine" in said
    report = json.loads(lab.call("check", "--json", *words[:2], "--python=/no", status=125).stdout)
    assert [one["check"] for one in report["findings"]].count("input") == 1


def test_a_node_that_falls_back_on_another_python_is_named(make_lab):
    lab = make_lab(3)
    for name in ("head", "node1"):
        lab.cluster.path(name, "/opt/python").symlink_to(sys.executable)
    for name in ("head", "node1", "node2"):
        venv = lab.cluster.path(name, "/opt/venv")
        (venv / "bin").mkdir(parents=True)
        (venv / "bin/python").symlink_to("/opt/python")
        torch = venv / "lib" / os.path.basename(os.path.realpath(sys.executable))
        (torch / "site-packages/torch").mkdir(parents=True)
        (torch / "site-packages/torch/__init__.py").touch()
    said = lab.run(
        "--dry-run", lab.write("train.py", ""), env={"VIRTUAL_ENV": "/opt/venv"}, status=125
    ).stderr
    dead = "node2: /opt/venv/bin/python is a dead link to /opt/python"
    assert f"{dead}, so the job would use {sys.prefix}/bin/python" in said
    assert f"node[2-3]: {sys.prefix}/bin/python" in said


def test_a_launch_folder_behind_a_link_that_only_the_launcher_has(lab):
    lab.cluster.path("head", "/opt/link").symlink_to(lab.folder)
    job = lab.run("pwd", cwd="/opt/link", env={"PWD": "/opt/link"})
    assert job.lines == [str(lab.folder)] * 2


def test_cuda_visible_devices_holds_on_the_launchers_own_machine_only(lab):
    for name in lab.cluster.names:
        Gpus(lab.cluster.bin(name), 4)
    show = ["-c", "echo $(hostname) $CUDA_VISIBLE_DEVICES"]
    options = {"on": "node1", "env": {"CUDA_VISIBLE_DEVICES": "2,3"}}
    both = lab.call("run", "-w", "node1,node2", *show, **options)
    assert sorted(both.lines) == ["node1 2,3", "node2 0,1,2,3"]
    alone = lab.call("run", "--local", "1", "--gpu", "num=1", *show, **options)
    assert alone.lines in (["node1 2"], ["node1 3"])


def test_logind_removing_shared_memory_at_logout_is_no_hazard(make_lab):
    lab = make_lab(1)
    lab.cluster.add_user("kim")
    folder = lab.cluster.path("node1", "/etc/systemd/logind.conf.d")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "site.conf").write_text("[Login]\nRemoveIPC=yes\n")
    assert "warning" not in lab.run("-d", "true", user="kim").stderr
