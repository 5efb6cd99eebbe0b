"""`top`, on OpenSSH hosts with simulated GPUs, and its layout for a large cluster."""

import json
import re
from types import SimpleNamespace

import pytest

from sshlaunch.cli.render.topscreen import TopScreen
from sshlaunch.jobs.record import Stored
from sshlaunch.jobs.top.overview import JobView, Snapshot
from sshlaunch.plan.inventory import Gpu, Holder, Inventory
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.model import Host
from tests.e2e.debugging import scenes
from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import equip
from tests.harness.jobs import ELSEWHERE
from tests.harness.lifecycle import plan_of, spec_of
from tests.harness.terminal import Terminal

TRAIN = """
    import itertools, os, sys, time, torch, torch.distributed as dist
    if sys.argv[1] != "gloo":
        import like_nccl
        like_nccl.record()
    dist.init_process_group(sys.argv[1])
    optimizer = torch.optim.SGD([torch.ones(1)])
    for step in itertools.count():
        time.sleep(0.2 if dist.get_rank() == 1 and not os.path.exists("mended") else 0.05)
        loss = torch.ones(1)
        dist.all_reduce(loss)
        optimizer.step()
        print("step", step, loss.item())
"""


def snapshot(lab, *words, **options):
    return json.loads(lab.call("top", "--json", *words, **options).stdout)


def fill_cluster(lab):
    """One job runs, and another waits."""
    first, _ = equip(lab, 2, 1)
    first.occupy(1, name="/usr/bin/blender", memory=20480)
    first.change(1, temperature=88)
    text = r"printf 'first\n\033[31m[bold]10%%\r[bold]50%%\033[0m'; exec sleep 600"
    job = lab.detach("--name", "big", "--max-restarts", 2, "-c", text)
    waiting = lab.call("submit", *lab.hosts, "--name", "next", "true").stdout.strip()
    lab.until_logged(job, "first", 2)
    return first, job, waiting


def test_with_no_jobs_it_asks_for_hosts(local):
    assert "you have no jobs; name hosts with -H" in local.call("top").stdout


def test_a_pipe_gets_the_gpus_the_jobs_and_the_queue_once(lab):
    _, job, waiting = fill_cluster(lab)
    shown, listed = snapshot(lab), lab.jobs()
    assert shown["jobs"] == [{**listed[job], "slowest_rank": None}]
    assert [one["id"] for one in shown["queue"]] == [waiting]
    gpus = {(one["host"], one["index"]): one for one in shown["gpus"]}
    assert [gpus["node1", 1][key] for key in ("temperature_celsius", "free")] == [88, False]
    assert gpus["node2", 0]["jobs"][0]["id"] == job and gpus["node2", 0]["used_for_seconds"] > 0
    theirs = snapshot(lab, *lab.hosts, env=ELSEWHERE)
    assert ([x["id"] for x in theirs["jobs"]], theirs["queue"][0]["name"]) == ([job], "next")
    piped = lab.call("top").stdout
    assert re.search(r"^big +running +\w+ +1 of 3\n  \[bold\]50%$", piped, re.M), piped
    assert re.search(r"^node1 +1 +100% +20/80 GiB +88° +blender \(pid 424242\)$", piped, re.M)
    lab.call("stop", "--all")


@pytest.mark.slow
def test_a_terminal_shows_a_lost_host_and_goes_on(lab):
    first, _, _ = fill_cluster(lab)
    with Terminal(lab, "top", "--connect-timeout", 2, lines=24) as terminal:
        terminal.until("root big for", 2)
        assert re.search(r"^next +1 +\w+ +place 1 in the queue", terminal.text, re.M)
        lab.cluster.cut_from_head("node2")
        terminal.until("node2: lost: ")
        first.change(1, temperature=61)
        terminal.until("61°")
        lab.cluster.mend_from_head("node2")
        terminal.until("root big for", 2)
        terminal.type("q")
        terminal.finish(0)
        assert terminal.echoes
    lab.call("stop", "--all")


@pytest.mark.slow
def test_hosts_that_are_lost_or_have_a_broken_driver_do_not_end_it(make_lab):
    lab = make_lab(3)
    equip(lab, 1, 1)[1].set(driver="mismatch")
    lab.cluster.cut("node3")
    shown = lab.call("top", "--json", *lab.hosts, "--connect-timeout", 2, status=255)
    assert [gpu["host"] for gpu in json.loads(shown.stdout)["gpus"]] == ["node1"]
    assert "node3: lost: " in shown.stderr and "node2: nvidia-smi failed" in shown.stderr
    lab.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "like_nccl"])
def test_the_slowest_rank_is_named_for_as_long_as_it_is_slow(local, backend):
    scenes.add_like_nccl(local)
    local.hosts = ["--local", 3]
    job = local.begin("--per-rank", local.write("train.py", TRAIN), backend).until("step 30", 3)

    def slowest():
        return snapshot(local)["jobs"][0]["slowest_rank"]

    wait_until(lambda: slowest() == 1, "rank 1 to be named", timeout=60)
    assert re.search(r"[\d.]+ steps/s +rank 1 on \w+\n  step \d+ 3", local.call("top").stdout)
    (local.folder / "mended").touch()
    wait_until(lambda: slowest() is None, "no rank to be named", timeout=150)
    local.call("stop", "--all")
    job.finish(143)


def large_cluster(hosts):
    gpus = tuple(
        Gpu(n, f"GPU-{n}", "H100", 80 << 30, 60 << 30, 0, 99, lock="exclusive") for n in range(8)
    )
    lease = Holder("a1b2c3d4", "kim", "big", tuple(gpu.uuid for gpu in gpus), True, file="job-1")
    overview = {"problem": None, "ages": {"job-1": 7200}, "temperatures": {"GPU-3": 71}}
    seen = [
        SimpleNamespace(
            host=Host(f"gpu{n:02}"),
            overview=overview,
            inventory=Inventory(gpus, (lease,)),
            problem=None,
        )
        for n in range(hosts)
    ]
    vars(seen[1]).update(overview=None, inventory=Inventory(), problem="no route to host")
    manifest = Manifest.new("a1b2c3d4", spec_of(hosts, name="big"))
    manifest.plan = plan_of(hosts)
    return Snapshot(seen, [JobView(Stored(manifest, "running"), "4.0 steps/s", 0, "長い " * 50)])


@pytest.mark.parametrize(("hosts", "sign"), [(2, "60/80 GiB"), (12, "MEMORY"), (64, "HIGHEST")])
def test_every_host_fits_on_a_small_screen(hosts, sign):
    lines = TopScreen().fit(large_cluster(hosts), 80, 24)
    assert len(lines) == 24 and max(line.cell_len for line in lines) == 80
    text = "\n".join(line.plain for line in lines)
    assert len(set(re.findall(r"gpu\d\d", text))) == hosts, text
    for part in (sign, "71°", "gpu01: lost: no route to host", "rank 0 on node0", "kim big for 2h"):
        assert part in text, text


def test_keys_bring_every_gpu_into_view():
    screen, cluster, seen = TopScreen(), large_cluster(8), set()
    screen.fit(cluster, 80, 24)
    screen.press("\t")
    screen.press("x")
    assert "LOAD OF EACH GPU" in str(screen.fit(cluster, 80, 24))
    screen.press("\t")
    for _ in range(4):
        seen |= {line.plain[:9] for line in screen.fit(cluster, 80, 24) if "GiB" in line.plain}
        screen.press(" ")
    assert len(seen) == 7 * 8


@pytest.mark.parametrize(("width", "height"), [(1, 1), (10, 3), (300, 5)])
def test_no_screen_is_too_small(width, height):
    lines = TopScreen().fit(large_cluster(5), width, height)
    assert len(lines) == height and all(line.cell_len <= width for line in lines)
