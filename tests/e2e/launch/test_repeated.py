"""What takes too long for `make test`."""

import os
import signal
from pathlib import Path

import pytest

from tests.e2e.debugging import scenes
from tests.harness.jobs import SAVER

pytestmark = pytest.mark.slow

LAUNCHES = [scenes.UNDER_TORCHRUN, scenes.IN_A_SCRIPT, scenes.PER_RANK]


@pytest.mark.parametrize("backend", ["gloo", "like_nccl"])
@pytest.mark.parametrize("turn", range(24))
def test_the_culprit_is_right_every_time(lab, turn, backend):
    scenes.skew_clock(lab, f"node{turn // 2 % 2 + 1}", 100000)
    how = ["raises", "7", "0", "raises"][turn // 6]
    scenes.assert_culprit_is_named(lab, LAUNCHES[turn % 3], how, turn % 2, backend=backend)


def test_a_checkpoint_may_outlast_torchruns_own_30_seconds(lab):
    lab.write(
        "saver.py", SAVER.replace("save(*_):", "save(*_):\n        time.sleep(45 * int(rank))")
    )
    (lab.folder / "go").touch()
    lab.hosts = ["-w", "node1:2"]
    job = lab.begin("--grace", "60", "-c", "torchrun saver.py").until("ready", 2)
    job.send(signal.SIGINT).finish(130)
    assert sorted(job.lines[2:]) == ["TERM 0", "TERM 1", "saved 0", "saved 1"]


@pytest.fixture
def small_cgroup():
    """A child of this process's memory cgroup, with a limit of 100 MiB."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    base, limit = ("memory", "memory.limit_in_bytes") if "memory" in own else ("", "memory.max")
    group = Path(f"/sys/fs/cgroup/{base}{own[base]}/sshlaunch-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"needs a writable memory cgroup: {error}")
    try:
        if not (group / limit).exists():
            pytest.skip("needs the memory controller in child cgroups")
        (group / limit).write_text("100M")
        yield group
    finally:
        group.rmdir()


def test_a_real_out_of_memory_kill_is_called_one(small_cgroup, make_lab):
    lab = make_lab(1)
    lab.write(
        "hog.py",
        """
        import os, time
        with open("/proc/self/comm", "w") as name:  # with --warm, a stand-in has our command line
            name.write("hog")
        print("ready")
        while not os.path.exists("go"):
            time.sleep(0.02)
        hog = b"x" * 10**9
        """,
    )
    job = lab.begin("--per-rank", "hog.py").until("ready")
    (worker,) = lab.cluster.pids_named("node1", "hog")
    (small_cgroup / "cgroup.procs").write_text(str(worker))
    (lab.folder / "go").touch()
    assert "out-of-memory killer" in job.finish(137).stderr
