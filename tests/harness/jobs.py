"""Jobs that count, fail or resist a stop, and faults for their launcher."""

import os
import signal

from tests.harness.cluster.processes import wait_until

ELSEWHERE = {"XDG_STATE_HOME": "/tmp/another-machine"}
COUNTER = """
    import itertools, os, socket, sys, time
    host = socket.gethostname()
    for number in itertools.count():
        print(f"{number}.", end="")
        time.sleep(0.01)
        print(host)
        with open(f"{host}.count", "a") as file:
            file.write(".")
        if os.path.exists(f"{host}.fail"):
            os.remove(f"{host}.fail")
            sys.exit(7)
        if os.path.exists("end"):
            break
"""


def counting(lab):
    return ["--rank-order", "hostfile", "--per-rank", lab.write("counter.py", COUNTER)]


def counted(lab, host):
    path = lab.folder / f"{host}.count"
    return path.stat().st_size if path.exists() else 0


def let_count(lab, host, more):
    target = counted(lab, host) + more
    wait_until(lambda: counted(lab, host) >= target, f"{host} to go on", timeout=150)


def assert_each_line_once(lab, lines):
    for host in lab.cluster.names:
        own = [line for line in lines if line.endswith(host)]
        assert own == [f"{number}.{host}" for number in range(counted(lab, host))]


def daemons(lab, host="head"):
    return [one.pid for one in lab.cluster.processes(host) if is_daemon(one)]


def is_daemon(process):
    """Whether it is the coordinator of a detached job, of this or of an earlier release."""
    return any(sign in " ".join(process.argv) for sign in ("daemon_main.py job", "jobs.daemon"))


def kill_daemon(lab):
    (daemon,) = daemons(lab)
    os.kill(daemon, signal.SIGKILL)
    wait_until(lambda: not daemons(lab), "the daemon's end")


def shrink(lab, host, folder):
    lab.cluster.path(host, folder).mkdir(parents=True, exist_ok=True)
    lab.cluster.run(host, ["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder], check=True)


FAILING = "echo . >> attempts; exit 3"

STUBBORN = """
    import signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.run(["setsid", "-f", "sleep", "600"])
    print("ready")
    time.sleep(600)
"""
SLEEPER = "echo ready; sleep 600"
SAVER = """
    import os, signal, sys, time
    import torch.utils.data as data

    rank = os.environ["RANK"]

    def save(*_):
        os.write(1, f"TERM {rank}\\n".encode())  # in one piece: the ranks may share a pipe
        while rank == "1" and not os.path.exists("go"):
            time.sleep(0.02)
        for _ in range(20):
            next(batches)
        os.write(1, f"saved {rank}\\n".encode())
        sys.exit(3)

    if __name__ == "__main__":
        start = ["fork", "forkserver"][int(rank)]  # the default before Python 3.14, and since
        batches = iter(data.DataLoader(range(10**6), num_workers=1, multiprocessing_context=start))
        signal.signal(signal.SIGTERM, save)
        os.write(1, f"ready {os.getpid()}\\n".encode())
        time.sleep(600)
"""
