"""--end-with-master: a job with a head, and workers that would run for ever."""

import pytest

from tests.harness.cluster.processes import wait_until

# The head ends once the worker is up. The worker fails when it is stopped, as a server may.
JOB = """
    if [ $node_rank = 0 ]; then
        until [ -e up ]; do sleep 0.05; done
        exit $1
    fi
    echo "worker at $SSHLAUNCH_NODE_ADDR of $SSHLAUNCH_NODES"
    python3 worker.py
"""
WORKER = """
    import signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("worker was stopped"))
    open("up", "w").close()
    time.sleep(600)
"""


@pytest.mark.parametrize("status", [0, 5])
def test_the_job_has_the_status_of_node_0(lab, status):
    lab.write("worker.py", WORKER)
    words = ["--rank-order", "hostfile", "--end-with-master", lab.write("job.sh", JOB), status]
    job = lab.run(*words, status=status)
    first, second = map(lab.cluster.address, lab.cluster.names)
    assert job.lines == [f"worker at {second} of {first},{second}"]
    assert "worker was stopped" in job.stderr and "warning" not in job.stderr
    lab.assert_nothing_left()


def test_the_nodes_of_a_job_share_a_secret_that_is_stored_nowhere(local):
    for number in (1, 2):
        local.run("-c", f"echo $SSHLAUNCH_JOB_SECRET > secret{number}.$node_rank")
    one, same, other, _ = (path.read_bytes() for path in sorted(local.folder.glob("secret*")))
    assert one == same != other and len(one) > 32
    stored = [path for path in (local.folder / ".state").rglob("*") if path.is_file()]
    assert stored and not any(one.strip() in path.read_bytes() for path in stored)


def test_a_worker_that_fails_fails_the_job(local):
    text = "[ $node_rank = 0 ] || exit 3; sleep 600"
    assert (
        "(node 1) exited with code 3" in local.run("--end-with-master", "-c", text, status=3).stderr
    )


def test_a_script_ends_with_the_ranks_of_node_0(local):
    local.write("job.py", "import os, time; time.sleep(600 * int(os.environ['GROUP_RANK']))")
    local.run("--end-with-master", "job.py")
    local.until_nothing_left()


def test_the_nodes_of_a_detached_job_end_it_with_no_coordinator(lab):
    lab.write("worker.py", WORKER.replace('"up"', '"ready"'))
    job = lab.detach("--end-with-master", lab.write("job.sh", JOB), 0)
    wait_until((lab.folder / "ready").exists, "the worker")
    for name in lab.cluster.names:
        lab.cluster.cut_from_head(name)
    lab.write("up", "")
    wait_until(lambda: not any("worker.py" in one.argv for one in lab.leftovers()), "its end")
    for name in lab.cluster.names:
        lab.cluster.mend_from_head(name)
    lab.call("wait", job)
