"""The agent's parts, in this process, against the simulators and the real kernel."""

import fcntl
import os
import subprocess
import sys

import pytest

from sshlaunch.diagnose.usage import describe_usage
from sshlaunch.node.gpus import dcgm, leases, memory, nvidia, places, tools
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.gpus import visible_uuids
from tests.harness.nvidia import Gpus

CARD = {"job": "a1", "name": "", "gpus": ["GPU-0"], "exclusive": True, "gmem": 0}
CARD |= {"cpus": [], "memory": 0, "mps": ""}


@pytest.fixture
def gpus(tmp_path):
    return Gpus(tmp_path, 2)


def read_leases(uuids):
    with leases.behind_gate() as folder:
        return leases.read_leases(folder, uuids)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "FOLDER", str(tmp_path / "leases"))
    read_leases([])
    return tmp_path / "leases"


def read(gpus):
    return nvidia.read_gpus(str(gpus.folder / "nvidia-smi"), {})


def test_unknown_cells_and_old_drivers(gpus):
    gpus.change(0, mig=True)
    gpus.change(1, memory=None)
    split, unified = read(gpus)
    assert (split["mig"], split["utilization"], split["memory"]) == (True, None, 81559 << 20)
    assert (unified["memory"], unified["memory_used"]) == (None, None)
    gpus.set(driver_version="440.33.01")
    assert [gpu["uuid"] for gpu in read(gpus)] == gpus.uuids


@pytest.mark.parametrize(
    ("driver", "complaint"),
    [("mismatch", "version mismatch"), ("lost", "device handle"), ("hangs", "did not answer")],
)
def test_a_broken_driver_is_never_no_gpus(gpus, monkeypatch, driver, complaint):
    if driver == "hangs":
        monkeypatch.setattr(tools, "PATIENCE", 0.2)
    gpus.set(driver=driver)
    with pytest.raises(Refused, match=complaint):
        read(gpus)


def test_no_devices_is_an_error_if_the_driver_has_some(gpus, monkeypatch, tmp_path):
    gpus.set(driver="no-devices")
    monkeypatch.setattr(nvidia, "DRIVER_GPUS", str(tmp_path / "gpus"))
    assert read(gpus) == []
    (tmp_path / "gpus/0000:18:00.0").mkdir(parents=True)
    with pytest.raises(Refused, match="No devices were found"):
        read(gpus)


def test_a_missing_driver_is_an_error_only_where_there_may_be_a_gpu(gpus, monkeypatch, tmp_path):
    def add_device(name, vendor, kind):
        (tmp_path / "pci" / name).mkdir(parents=True)
        (tmp_path / "pci" / name / "vendor").write_text(f"{vendor}\n")
        (tmp_path / "pci" / name / "class").write_text(f"{kind}\n")

    gpus.set(driver="unloaded")
    monkeypatch.setattr(nvidia, "DRIVER_GPUS", str(tmp_path / "gpus"))
    monkeypatch.setattr(nvidia, "OTHER_DEVICES", ())
    monkeypatch.setattr(nvidia, "PCI_DEVICES", str(tmp_path / "pci"))
    with pytest.raises(Refused, match="couldn't communicate"):
        read(gpus)  # the bus is not shown
    add_device("another maker's display", "0x1a03", "0x030000")
    add_device("NVIDIA's PCI bridge", "0x10de", "0x060400")
    assert read(gpus) == []
    add_device("a GPU", "0x10de", "0x030200")
    with pytest.raises(Refused, match="couldn't communicate"):
        read(gpus)


@pytest.mark.parametrize("uuid", ["../x", "[Unknown Error]", "[N/A]", "README"])
def test_a_uuid_that_is_none_never_names_a_file(gpus, uuid):
    gpus.change(0, uuid=uuid)
    with pytest.raises(Refused, match="cannot identify GPU 0"):
        read(gpus)


def test_process_names_are_only_text():
    text = "GPU-1, 7, [N/A], /bin/a, b\x1b[2J\nGPU-1, 8, 100, [Not Found]\n"
    found = [(one["name"], one["memory"]) for one in nvidia.parse_processes(text)]
    assert found == [("a, b [2J", None), ("", 100 << 20)]


def test_topology(gpus):
    gpus.change(0, cpus="0-1,8-9")
    gpus.change(1, cpus="N/A")
    assert nvidia.read_near_cpus(str(gpus.folder / "nvidia-smi"), {}) == {0: [0, 1, 8, 9]}


@pytest.mark.parametrize(
    ("setting", "visible"),
    [(None, "ab"), ("", ""), ("-1", ""), ("1, 0", "ba"), ("0,9,1", "a"), ("GPU-b", "b")],
)
def test_the_nodes_own_setting(setting, visible):
    gpus = [{"index": index, "uuid": f"GPU-{one}00"} for index, one in enumerate("ab")]
    assert visible_uuids(gpus, setting) == [f"GPU-{one}00" for one in visible]


def test_a_lease_is_all_or_nothing_and_needs_a_fresh_view(folder):
    first, second = leases.Lease(), leases.Lease()
    assert first.take(CARD, seen=[])
    (card,) = read_leases([])["jobs"]
    assert not card["settled"]
    other = {**CARD, "job": "b2", "gpus": ["GPU-1"]}
    assert not second.take(other, seen=[])
    assert not second.take({**other, "gpus": ["GPU-1", "GPU-0"]}, seen=[card["file"]])
    first.settle()
    view = read_leases(["GPU-0", "GPU-1"])
    assert view["locks"] == {"GPU-0": "exclusive", "GPU-1": None}
    assert [job["settled"] for job in view["jobs"]] == [True]
    first.release()
    assert sorted(os.listdir(folder)) == ["GPU-0", "GPU-1", "README"]


def test_a_lease_survives_the_removal_of_its_file(folder):
    lease = leases.Lease()
    assert lease.take(CARD, seen=[])
    (folder / "GPU-0").unlink()
    assert read_leases(["GPU-0"])["locks"] == {"GPU-0": "exclusive"}
    lease.release()


def test_dead_and_damaged_cards_are_passed_over(folder):
    (folder / "job-dead").write_text("{}")
    os.mkfifo(folder / "job-pipe")
    (folder / "job-folder").mkdir()
    (folder / "job-link").symlink_to("README")
    for text in ("", "[1]", '{"job": 1}', "[" * 5000):
        with (folder / "job-damaged").open("w") as file:
            print(text, file=file, flush=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            assert read_leases([])["jobs"] == []
    assert not (folder / "job-dead").exists()


def test_places_are_untrusted_and_expire(folder):
    def read():
        with leases.behind_gate() as opened:
            return places.read_places(opened)

    place = {**CARD, "ticket": 7, "count": 1}
    holder = places.Places()
    for forged in ({"ticket": -1}, {"ticket": "1"}, {"count": 1 << 70}, {"job": 1}, {"gpus": 1}):
        holder.hold("x", [{**place, **forged}])
        assert read() == []
    holder.hold("x", [{**place, "name": "\x1b[2J\nx", "user": "nobody", "mine": False}])
    (seen,) = read()
    assert (seen["ticket"], seen["mine"], seen["name"].isprintable()) == (7, True, True)
    assert seen["user"] != "nobody"
    for when in (0, 1 << 33):
        os.utime(folder / seen["file"], (when, when))
        assert read() == []
    holder.release()


def test_a_linked_folder_is_refused(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.setattr(leases, "FOLDER", str(tmp_path / "link"))
    with pytest.raises(Refused, match="link: it is a symbolic link"):
        read_leases(["GPU-0"])


LOADERS = """
import mmap, os, sys
data = bytearray(b"x") * (40 << 20)
with open(sys.argv[1], "rb") as file:
    dataset = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
sum(dataset[::4096])
for _ in range(4):
    if os.fork() == 0:
        break
os.write(1, b"%d\\n" % os.getpid())
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_forked_loaders_and_mapped_files_are_not_counted(tmp_path):
    dataset = tmp_path / "dataset"
    dataset.write_bytes(bytes(40 << 20))
    argv = [sys.executable, "-S", "-c", LOADERS, dataset]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        pids = [int(job.stdout.readline()) for _ in range(5)]
        assert memory.measure(pids, limit=1 << 40) > 200 << 20
        assert 40 << 20 < memory.measure(pids, limit=100 << 20) < 60 << 20


class Keeping:
    def __init__(self, *laps):
        self.heard = []
        self._laps = list(laps)

    def answer(self, outcome):
        assert self.heard == []

    def tell(self, report):
        self.heard.append(vars(report))

    def job_ends_within(self, seconds):
        self._laps.pop(0)()
        return not self._laps


def engine_of(gpus):
    return dcgm.Engine(str(gpus.folder / "dcgmi"), {}, "localhost:5555", "job")


def test_a_long_job_is_measured_in_laps_and_survives_a_silent_engine(gpus):
    gpus.change(1, name="NVIDIA GeForce RTX 4090")
    keeping = Keeping(
        lambda: None, lambda: gpus.set(engine=None), lambda: gpus.set(engine="localhost:5555")
    )
    dcgm.measure_job(engine_of(gpus), read(gpus), keeping, answer={})
    usages = [message["usage"] for message in keeping.heard if "usage" in message]
    assert usages[0][0]["seconds"] == usages[1][0]["seconds"] < usages[2][0]["seconds"]
    assert (usages[2][1]["energy_joules"], usages[2][1]["peak_memory_bytes"]) == (None, 31 << 30)
    assert any("incomplete" in message.get("text", "") for message in keeping.heard)
    assert gpus.engine["groups"] == gpus.engine["jobs"] == {}


def test_laps_are_weighted_by_their_length():
    keys = ("seconds", "energy_joules", "utilization_percent", "peak_memory_bytes")
    laps = [dict(zip(keys, lap, strict=True)) for lap in [(90, 5, 100, 7), (10, None, 0, 9)]]
    assert list(dcgm.add_up(laps).values()) == [100, 5, 90, 9]


def test_a_group_is_deleted_even_if_it_could_not_be_filled(gpus):
    with pytest.raises(Refused, match="Bad parameter"), engine_of(gpus).group(["9"]):
        pytest.fail("there is no GPU 9")
    assert (gpus.engine["made"], gpus.engine["groups"]) == (1, {})


def test_the_engine_of_another_machine_is_refused(gpus):
    with pytest.raises(Refused, match="does not know GPU 0"):
        engine_of(gpus).find([{"index": 0, "uuid": "GPU-elsewhere"}])


def test_the_usage_of_a_large_job_is_shown_by_host():
    figures = {"seconds": 7200, "energy_joules": 3.6e6, "utilization_percent": 90}
    usage = [{"host": f"gpu{n // 8}", "gpu": n % 8, **figures} for n in range(800)]
    rows = [" ".join(line.split()) for line in describe_usage(usage)[0].text.splitlines()]
    assert rows[2] == "gpu0 0-7 2h 8.0 kWh 90% -"
    assert rows[-2:] == ["68 more hosts 2h 544.0 kWh 90% -", "all 2h 800.0 kWh 90% -"]
