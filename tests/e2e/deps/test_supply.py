"""What is fetched for nodes of another platform than the launcher's."""

import asyncio
import os
import zipfile
from importlib.metadata import version
from types import SimpleNamespace

from sshlaunch.deps.lock import Lock
from sshlaunch.deps.supply import Supply, pack
from tests.harness.index import Index


def test_uv_and_wheels_are_those_of_the_nodes_platform(tmp_path, monkeypatch):
    index = SimpleNamespace(
        add=lambda name, data: (tmp_path / name, (tmp_path / name).write_bytes(data))[0]
    )
    wheels = []
    for arch in ("x86_64", "aarch64", "ppc64le"):
        program = {f"uv-{version('uv')}.data/scripts/uv": arch}
        Index.add_wheel(index, "uv", version("uv"), (), f"py3-none-manylinux_2_17_{arch}", program)
        tag = f"cp39-cp39-manylinux_2_28_{arch}"
        path = Index.add_wheel(index, "fast", "1.0", (), tag, {"fast.so": arch})
        wheels.append({"path": str(path), "hashes": {}})
    for name, value in {
        "OFFLINE": "1",
        "FIND_LINKS": tmp_path,
        "CACHE_DIR": tmp_path / "c",
    }.items():
        monkeypatch.setenv(f"UV_{name}", str(value))
    lock = Lock("3.9", [{"name": "fast", "version": "1.0", "wheels": wheels}])
    arch = "x86_64" if os.uname().machine == "aarch64" else "aarch64"
    spec = SimpleNamespace(deps=None, deps_may_build=True)
    supply = Supply(spec, lock, {"arch": arch, "glibc": 35}, tmp_path)
    assert asyncio.run(supply.uv()).read_text() == arch
    ((name, installed),) = asyncio.run(supply.wheels(lock.packages)).items()
    pack(installed, tmp_path / name)
    assert name.endswith(f"cp39-cp39-manylinux_2_28_{arch}.whl")
    assert zipfile.ZipFile(tmp_path / name).read("fast.so").decode() == arch
