"""Which GPUs are free: from the simulated nvidia-smi, through the agent, to the inventory."""

import pytest

from sshlaunch.node.gpus import leases, view
from sshlaunch.plan.inventory import Inventory
from sshlaunch.plan.placement import Grant
from tests.harness.nvidia import Gpus
from tests.harness.placement import indices, job, placed

KWIN = ("/usr/bin/kwin_wayland", 25, "C+G")
PLASMA = [KWIN, ("/usr/bin/plasmashell", 320, "G"), ("/usr/bin/Xwayland", 4, "G")]
BROWSER = ("/opt/google/chrome/chrome --type=gpu-process --render-node=/dev/dri/x", 1300, "C+G")
GH200, SPARK = {"name": "NVIDIA GH200 480GB"}, {"name": "NVIDIA GB10"}
JETSON = {"name": "Orin (nvgpu)", "memory": None, "uuid": "1f2e3d4c-0000-5000-8000-0123456789ab"}


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "FOLDER", str(tmp_path / "leases"))
    monkeypatch.setattr(view, "_is_in_container", lambda: True)
    return Gpus(tmp_path, 2)


def look(gpus, processes=(), env=None, **values):
    for pid, (name, memory, kind) in enumerate(processes, 5_000_001):
        gpus.occupy(0, pid, name, memory, kind)
    gpus.change(0, **values)
    return Inventory.from_json(view.look(str(gpus.folder / "nvidia-smi"), env or {}, False, False))


@pytest.mark.parametrize(
    ("processes", "values"),
    [
        (PLASMA, {"used": 596}),
        ([*PLASMA, BROWSER, ("/usr/bin/an-editor", 700, "G")], {"used": 2700, "load": 40}),
        ([("/usr/libexec/gnome-remote-desktop-daemon", 390, "C+G")], {}),
        ([("/usr/bin/a-new-compositor", 60, "C+G")], {}),
        ([], {"display": True, "used": 1700}),  # WSL lists none of Windows's processes
        ([], {"load": 100}),  # the last sample of a job that has ended
        ([], {**GH200, "used": 40_000}),
        ([], {"name": "A later model", "addressing": "ATS", "used": 9000}),
        (PLASMA, {**SPARK, "used": 9000, "load": 30}),
        ([], {**SPARK, "memory": None}),
        ([], JETSON),
        ([], {**JETSON, "uuid": "[N/A]"}),
    ],
)
def test_idle(gpus, processes, values):
    inventory = look(gpus, processes, **values)
    assert inventory.gpus[0].is_free
    assert inventory.users_of(inventory.gpus[0]) == []


@pytest.mark.parametrize(
    ("processes", "values", "user"),
    [
        ([*PLASMA, ("/usr/bin/python3", 4, "C")], {"load": 0}, "(python3)"),
        ([*PLASMA, ("./solver", 20, "C")], {"load": 0}, "(solver)"),
        ([*PLASMA, ("/venv/bin/python", 100, "C+G")], {}, "(python)"),
        ([*PLASMA, ("/usr/bin/blender", 900, "C+G")], {}, "(blender)"),
        ([*PLASMA, ("/games/game", 6000, "G")], {}, "(game)"),
        ([("/sim/headless", 600, "G")] * 8, {}, "(headless)"),
        ([("[Not Found]", 20, "C+G")], {}, "pid 5000001"),
        (PLASMA, {"used": 5000}, "a hidden process"),
        ([], {"display": True, "used": 5000}, "a hidden process"),
        ([], {"used": 600, "load": 60}, "a hidden process (600 MiB in use)"),
        ([("/usr/bin/python3", 500, "C")], {**GH200, "load": 0}, "(python3)"),
        ([], {**GH200, "used": 40_000, "load": 95}, "a hidden process"),
        ([], {**SPARK, "memory": None, "load": 95}, "a hidden process (it is working)"),
        ([("/usr/bin/python3", 500, "C")], JETSON, "(python3)"),
    ],
)
def test_busy(gpus, processes, values, user):
    inventory = look(gpus, processes, **values)
    assert not inventory.gpus[0].is_free
    assert all(user in one for one in inventory.users_of(inventory.gpus[0]))
    assert inventory.users_of(inventory.gpus[0])
    assert inventory.emptied().gpus[0].is_free


def test_outside_a_container_a_load_without_a_process_is_nobodys(gpus, monkeypatch):
    monkeypatch.setattr(view, "_is_in_container", lambda: False)
    assert look(gpus, **GH200, used=40_000, load=95).gpus[0].is_free


def test_the_card_with_the_desktop_is_taken_last(gpus):
    gpus.occupy(1, name="/usr/lib/xorg/Xorg", memory=4, kind="G")
    inventory = look(gpus, PLASMA)
    assert [one.name for one in inventory.gpus[0].desktop] == ["kwin_wayland"]
    assert indices(placed(job(1), inventory)) == [1]
    assert indices(placed(job(), inventory)) == [0, 1]


def test_the_file_cache_is_room_for_gmem(gpus):
    inventory = look(gpus, **GH200, used=60_000)
    assert isinstance(placed(job("num=2:gmem=70G"), inventory), Grant)
    assert placed(job("num=2:gmem=90G"), inventory).lasting


def test_cuda_names_a_jetsons_gpu_with_the_prefix(gpus):
    inventory = look(gpus, env={"CUDA_VISIBLE_DEVICES": "GPU-1f2e3d4c"}, **JETSON)
    assert [gpu.visible for gpu in inventory.gpus] == [True, False]
