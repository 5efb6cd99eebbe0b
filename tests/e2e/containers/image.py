"""Builds the tests' images from this machine's own programs, with no registry."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PROGRAMS = ("bash", "sh", "env", "cat", "true", "sleep", "id", "setsid", "ls", "mkdir")
FOLDERS = ("etc", "tmp", "proc", "sys", "dev", "var/tmp", "usr/bin", "usr/lib", "usr/lib64")
PREFIX = "/opt/python"  # only the image's own PATH leads here
PATH = f"{PREFIX}/bin:/usr/bin"
LIBRARY = f"lib/python{sysconfig.get_python_version()}"
PACKAGES = f"{PREFIX}/{LIBRARY}/site-packages"
OUR_PACKAGES = sysconfig.get_path("purelib")
TORCHRUN = f"#!{PREFIX}/bin/python\nfrom torch.distributed.run import main\nmain()\n"
LEFT_OUT = ("site-packages", "test", "idlelib", "ensurepip", "config-*", "*.opt-?.pyc")


def build(root, programs=PROGRAMS, python=True):
    """A root file system. Its Python is the tests' own, so that their torch fits it."""
    for folder in FOLDERS:
        (root / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "workspace").mkdir()
    for name in ("tmp", "workspace"):  # the second as in NVIDIA's images
        (root / name).chmod(0o1777)
    (root / "etc/marker").write_text("inside\n")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "etc/profile").write_text("PATH=/usr/bin\n")  # as Debian's does
    settings = root / ".singularity.d/env/10-docker2singularity.sh"  # Apptainer's ENV lines
    settings.parent.mkdir(parents=True)
    settings.write_text(f"export PATH={PATH} FROM_IMAGE=yes\n")
    binaries = [shutil.which(name) for name in programs]
    for path in binaries:
        shutil.copy(path, root / "usr/bin")
    if python:
        binaries += _add_python(root / PREFIX.lstrip("/"))
    listed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for path in set(re.findall(r"(?m)^\t(?:\S+ => )?(/\S+)", listed)):
        if not path.startswith(sys.prefix):
            is_loader = os.path.basename(path).startswith("ld-")
            shutil.copy(path, root / (path.lstrip("/") if is_loader else "usr/lib"))
    return root


def add_torch(root):
    """Links, where the file system allows, since torch is large."""

    def link(source, target):
        try:
            os.link(source, target)
        except OSError:
            shutil.copy2(source, target)

    ours = shutil.ignore_patterns("*sshlaunch*")
    target = root / PACKAGES.lstrip("/")
    shutil.copytree(OUR_PACKAGES, target, copy_function=link, ignore=ours, dirs_exist_ok=True)
    return root


def pack(root):
    archive = root.with_suffix(".tar")
    if not archive.exists():
        subprocess.run(["tar", "-C", root, "-cf", archive, "."], check=True)
    return archive


def _add_python(prefix):
    """Returns the files whose libraries are needed."""
    program = os.path.realpath(sys.executable)
    (prefix / "bin").mkdir(parents=True)
    shutil.copy(program, prefix / "bin/python3")
    (prefix / "bin/python").symlink_to("python3")
    (prefix / "bin/torchrun").write_text(TORCHRUN)
    (prefix / "bin/torchrun").chmod(0o755)
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(library, prefix / LIBRARY, ignore=shutil.ignore_patterns(*LEFT_OUT))
    (prefix / LIBRARY / "site-packages").mkdir()
    torch = Path(OUR_PACKAGES, "torch/lib").glob("*.so")
    numpy = Path(OUR_PACKAGES, "numpy").rglob("_multiarray_umath*.so")
    return [program, *library.glob("lib-dynload/*.so"), *torch, *numpy]
