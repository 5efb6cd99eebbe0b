"""AMD, Intel and Ascend nodes, with stand-ins for their builds of torch."""

import sys
from types import SimpleNamespace

import pytest

from sshlaunch.check.rank import BACKENDS, find_device
from tests.e2e.checks.helpers import assert_healthy, assert_names_check

COUNTING = """
import os, types
def device_count():
    return len(os.environ.get("HIP_VISIBLE_DEVICES", "0,1,2").split(","))
{} = types.SimpleNamespace(device_count=device_count)
"""
BUILDS = {
    "AMD": ("cuda", "hip: Optional[str] = '6.4.43482'\nxpu = None"),
    "Intel": ("xpu", "hip = None\nxpu: Optional[str] = '20250101'"),
    "Ascend": ("npu", "hip = None"),
    "none": ("cuda", "hip: Optional[str] = None\nxpu: Optional[str] = None"),
}


def build(local, vendor):
    site = "env/lib/python{}.{}/site-packages".format(*sys.version_info)
    device, settings = BUILDS[vendor]
    local.write(f"{site}/torch/__init__.py", COUNTING.format(device))
    local.write(f"{site}/torch/version.py", f"__version__ = '2.13.0'\n{settings}")
    if vendor == "Ascend":
        local.write(f"{site}/torch_npu/__init__.py", "")
    local.write("env/pyvenv.cfg", f"home = {sys.base_prefix}/bin")
    (local.folder / "env/bin").mkdir()
    (local.folder / "env/bin/python").symlink_to(sys.executable)
    return ["--python", local.folder / "env/bin/python", "--gpu", "auto"]


@pytest.mark.parametrize("vendor", BUILDS)
def test_each_device_gets_a_rank_and_the_vendors_variables_travel(local, vendor):
    local.hosts = ["--local", "1", *build(local, vendor)]
    env = {"HSA_XNACK": "1", "HCCL_BUFFSIZE": "2"}
    assert_healthy(job := local.run("-c", "echo $nproc_per_node; env | grep -c '^H[SC]'", env=env))
    assert job.lines == ["1" if vendor == "none" else "3", "2"]


def test_the_user_can_choose_fewer(make_lab):
    lab = make_lab(1)
    words = [*build(lab, "AMD"), "-c", "echo $nproc_per_node"]
    assert lab.call("run", "-w", "node1", "-x", "HIP_VISIBLE_DEVICES=0,2", *words).lines == ["2"]
    assert lab.call("run", "-w", "node1:1", *words).lines == ["1"]
    assert_names_check(lab.call("run", "-w", "node1 gpus=0,2", *words, status=125), "gpu-list")


@pytest.mark.parametrize("device", BACKENDS)
def test_check_reduces_on_those_devices(device):
    torch = SimpleNamespace(**{device: SimpleNamespace(is_available=lambda: True)})
    dist = SimpleNamespace(**{f"is_{BACKENDS[device]}_available": lambda: True})
    assert find_device(torch, dist) == device
    assert find_device(torch, SimpleNamespace()) is None
