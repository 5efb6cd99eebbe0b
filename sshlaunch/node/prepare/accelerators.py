"""Counts AMD, Intel and Ascend devices, which have no nvidia-smi, by asking the job's torch.

A device file proves nothing, since a desktop's built-in graphics has one. The build of torch does.
"""

from __future__ import annotations

import os
import re

from ...wire.errors import Refused
from ..settings import read_settings

PATIENCE = 120.0
# For each vendor, the code that prints the number of its devices.
COUNTERS = {
    "AMD": "import torch; print(torch.cuda.device_count())",
    "Intel": "import torch; print(torch.xpu.device_count())",
    "Ascend": "import torch, torch_npu; print(torch.npu.device_count())",
}


def vendor_of(torch: str) -> str | None:
    """`torch` is the package's folder."""
    settings = read_settings(f"{torch}/version.py")
    built_for = {name.partition(":")[0] for name, value in settings.items() if value != "None"}
    if "hip" in built_for:
        return "AMD"
    if "xpu" in built_for or "+xpu" in settings.get("__version__", ""):
        return "Intel"
    return "Ascend" if os.path.isdir(f"{torch}_npu") else None


def count_devices(vendor: str, python: str, env: dict[str, str], workdir: str) -> int:
    import subprocess

    hint = "repair that, or give the number of ranks with --nproc-per-node"
    argv, nothing = [python, "-c", COUNTERS[vendor]], subprocess.DEVNULL
    try:
        done = subprocess.run(
            argv, env=env, cwd=workdir, stdin=nothing, capture_output=True, timeout=PATIENCE
        )
    except subprocess.TimeoutExpired:
        text = f"torch did not count its {vendor} devices in {PATIENCE:g}s"
        raise Refused(text, hint, about="devices") from None
    numbers = re.findall(rb"(?m)^[0-9]+$", done.stdout)
    if done.returncode or not numbers:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Refused(f"torch cannot count its {vendor} devices: {why}", hint, about="devices")
    return int(numbers[-1])
