"""Counts what a launch asks of a node one after the other, since each costs a round trip."""

import sys

import pytest

pytestmark = pytest.mark.slow

COUNT = """
from sshlaunch.cli import main
from sshlaunch.hosts.connection import Connection

events, real = open("events", "w", buffering=1), Connection.ask

def ask(self, request, reply):
    def replied(outcome):
        print("<" + request.op(), file=events)
        reply(outcome)

    print(">" + request.op(), file=events)
    real(self, request, replied)

Connection.ask = ask
main()
"""


def test_one_round_of_probes_is_all_that_lies_between_the_survey_and_the_start(lab):
    lab.run("hostname", program=[sys.executable, "-c", COUNT])
    events = [one for one in (lab.folder / "events").read_text().split() if "Ping" not in one]
    # The surveys went with the agents. Then all goes out before any of it is answered.
    surveyed = max(index for index, one in enumerate(events) if one == "<prepare.Survey") + 1
    asked = ["prepare.Probe"] * 3 + ["session.Claim"] * 2
    assert sorted(events[surveyed : surveyed + 5]) == [f">{op}" for op in asked]
    assert sorted(events[surveyed + 5 :]) == [f"<{op}" for op in asked]
