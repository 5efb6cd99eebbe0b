"""Installs the peers that come from PyPI, and checks for those that come from Debian."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

VENV = Path(__file__).resolve().parent.parent / ".venv-peers"


def install() -> None:
    if not all(map(shutil.which, ("pdsh", "clush", "mpirun"))):
        sys.exit("the benchmarks need: apt-get install pdsh clustershell openmpi-bin")
    if not (VENV / "bin/deepspeed").exists():
        pip = [VENV / "bin/pip", "install", "--quiet"]
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        subprocess.run([*pip, "torch==2.13.0", "numpy", "setuptools", "wheel"], check=True)
        subprocess.run(
            [*pip, "--no-build-isolation", "deepspeed", "torchrunx"],
            env={**os.environ, "DS_BUILD_OPS": "0"},
            check=True,
        )
        # One program calls both torchrunx and sshlaunch.
        editable = ["--editable", VENV.parent, "--config-settings", "editable_mode=compat"]
        subprocess.run([*pip, *editable], check=True)
