"""Other users and other machines cannot reach what is the job's."""

import signal
import subprocess

import pytest

from tests.e2e.checks.helpers import assert_names_check
from tests.harness.forward import CLIENT, ECHO, talk

STORE = """
    import os, subprocess, torch.distributed as dist
    dist.init_process_group("gloo")
    listed = subprocess.check_output(["ss", "-Hltn"], text=True).splitlines()
    print("listens on", *{line.split()[3].rpartition(":")[0] for line in listed})
    dist.destroy_process_group()
"""


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    "words",
    [
        ["--local", "1", "job.py"],
        ["--local", "2", "--per-rank", "job.py"],
        ["--local", "1", "-c", "torchrun --standalone job.py"],
        ["--local", "2", "--warm", "job.py"],
    ],
)
def test_with_local_nothing_listens_beyond_loopback(make_lab, words):
    lab = make_lab(1)
    lab.write("job.py", STORE)
    for _ in range(1 + ("--warm" in words)):
        job = lab.call("run", *words)
        assert {line for line in job.lines if "listens" in line} == {"listens on 127.0.0.1"}
    lab.close()


def test_a_forward_is_its_owners_and_leads_only_to_the_jobs_server(make_lab):
    lab = make_lab(1)
    lab.cluster.add_user("lee")
    lab.write("echo.py", ECHO.replace('"127.0.0.1"', "socket.gethostname()"))
    job = lab.begin("--forward", "6006", "-c", "python3 -S echo.py 6006").until("listening")
    talk(lab, 6006).until("node1\n")
    options = {"program": ["/usr/bin/python3"], "user": "lee", "stdin": subprocess.PIPE}
    other = lab.start("-c", CLIENT, 6006, **options).finish()
    assert other.stdout == "" and "ConnectionRefused" not in other.stderr
    refused = lab.run("--forward", "7007:6006", "true", status=125)
    assert "port 6006 on node1 is taken" in refused.stderr
    assert_names_check(refused, "port-taken")
    job.send(signal.SIGTERM).finish(143)
