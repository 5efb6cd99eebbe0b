"""The commands of the README and the manual work as they are written."""

import re
import shutil
import sys

import pytest

from tests.harness.gpus import equip
from tests.harness.index import Index
from tests.harness.launcher import PAGES, ROOT

pytestmark = pytest.mark.slow

HAVE_OWN_SUITES = ("frameworks.md",)
ON_BARE_HOSTS = ("README.md", "start.md")
TRAIN_FOR_REAL = (*ON_BARE_HOSTS, "python.md")
ALIASES = "Host gpu01 ash\n HostName node1\nHost gpu02 birch\n HostName node2\n"
BLOCK = re.compile(r"^```(sh|console)\n(.*?)^```|^    (?:\$ )?(sshlaunch .*?)$", re.M | re.S)
NOT_RUN = re.compile(r"^(make|python3 -m venv) |\[OPTIONS]|\[PATH|# needs a")


def commands_of(page):
    for kind, block, line in BLOCK.findall(page.read_text()):
        lines = (block or line).replace("\\\n", " ").splitlines()
        if kind == "console":
            lines = [one[2:] for one in lines if one.startswith("$ ")]
        yield from (one for one in lines if not NOT_RUN.search(one))


def furnish(lab, page):
    cluster = lab.cluster
    cluster.path("head", ".ssh/config").write_text(ALIASES)
    programs = dict.fromkeys(("pip", "conda"), "true")
    programs["python3"] = f'exec {sys.executable} "$@"'
    for host in ["head"] if page.name in ON_BARE_HOSTS else ["head", *cluster.names]:
        for name, text in programs.items():
            (cluster.bin(host) / name).write_text(f"#!/bin/sh\n{text}\n")
            (cluster.bin(host) / name).chmod(0o755)
    index = Index(cluster, is_private=page.name == "start.md")
    if page.name in ON_BARE_HOSTS:
        index.add_torch()
    lab.env.update(index.env)
    if page.name not in TRAIN_FOR_REAL:
        equip(lab, 8, 8)
    shutil.copytree(ROOT / "examples", lab.folder / "examples")
    lab.write("hostfile", "gpu01\ngpu02\n")
    lab.write("inventory.ini", "[gpu]\ngpu01\ngpu02\n")
    lab.write("job.sh", "mkdir -p ckpt; touch ckpt/last\n")
    lab.write("job.yaml", "".join(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S)[:1]))
    for name in ("train.py", "eval.py", "data/sample"):
        lab.write(name, "")


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in HAVE_OWN_SUITES and any(commands_of(page))],
    ids=lambda page: page.name,
)
def test_each_command_succeeds_without_a_warning(lab, page):
    furnish(lab, page)
    script = "\n".join(commands_of(page))
    if " big" in script and "--name big" not in script:
        lab.detach("--name", "big", "--gpu", "none", "python", "-c", "import time; time.sleep(600)")
        script += "\nsshlaunch stop big && sshlaunch rm big"
    typing = lab.start("-exc", script, program=["bash"], env={"HF_TOKEN": "secret"})
    typing.process.wait(500)
    assert typing.status == 0, typing
    assert "\nwarning:" not in typing.stderr, typing
    if page.name == "start.md":
        assert typing.lines.count("resuming from step 60") == 2, typing
    lab.call("wait", "--all")
    assert {job["state"] for job in lab.jobs().values()} <= {"succeeded"}
