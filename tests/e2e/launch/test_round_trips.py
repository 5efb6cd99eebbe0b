"""Counts what a launch asks of a node one after the other, since each costs a round trip."""

import sys

import pytest

pytestmark = pytest.mark.slow

COUNT = """
from sshlaunch.cli import main
from sshlaunch.hosts.connection import Connection

def log(name, way, events=open("events", "w", buffering=1)):
    real = getattr(Connection, name)
    def logged(self, message):
        print(way + message["op"], file=events)
        real(self, message)
    setattr(Connection, name, logged)

log("_write", ">")
log("_dispatch", "<")
main()
"""


def test_one_round_of_probes_is_all_that_lies_between_the_survey_and_the_start(lab):
    lab.run("hostname", program=[sys.executable, "-c", COUNT])
    events = (lab.folder / "events").read_text().split()
    before = events[: events.index(">start")]
    steps = [one for one in before if one == "<reply" or (one[0] == ">" and one != ">ping")]
    # The surveys went with the agents. Three probes go out before any of them is answered.
    assert steps == [*["<reply"] * 2, *[">probe"] * 3, *["<reply"] * 3]
