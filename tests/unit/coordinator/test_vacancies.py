"""When a spare may step in, against a fake clock."""

from dataclasses import replace

import pytest

from sshlaunch.coordinator.lifecycle import model
from sshlaunch.coordinator.lifecycle.decide import begin, decide
from sshlaunch.coordinator.prepare.spares import Vacancy
from sshlaunch.plan.manifest import Manifest
from sshlaunch.plan.model import LAUNCHER, History, Replacement
from sshlaunch.wire.errors import Refused
from tests.harness.lifecycle import node, plan_of, spec_of

SHARED, APART = [0, 0], [0, 1]
ECC = {"type": "RuntimeError", "message": "uncorrectable ECC error encountered", "traceback": ""}


class Job:
    def __init__(self, folders=APART, hosts=3, history=None, **options):
        options = {"max_restarts": 5, "orphan_timeout": 10, "grace": 4, **options}
        self.state, _ = begin(spec_of(hosts, idle_warning=0, **options), "launcher", "us", None, 1)
        self.plan = replace(
            plan_of(len(folders)), history=History(folders=folders, **history or {})
        )
        self.now, self.said = 1000.0, ""
        decide(self.state, model.Observed([]), self.now)
        decide(self.state, model.LaunchPrepared(1, self.plan), self.now)

    def until_decided(self, *reports, seconds=100):
        """The next launch, or the verdict."""
        named = [one._replace(name=f"node{rank}") for rank, one in enumerate(reports)]
        for _ in range(2 * seconds):
            self.now += 0.5
            for action in decide(self.state, model.Observed(named), self.now):
                self.said += action.notice.text if isinstance(action, model.Say) else ""
                if isinstance(action, model.Launch | model.Finish):
                    return action
        return None


def stopped(**status):
    return node("finished", "peer", **{"writers": [], **status})


def lost(**status):
    return node(**{"writers": [], **status})._replace(reachable=False)


def faulty(**status):
    ranks = [{"rank": 1, "pid": 9, "code": 1, "ended": 1.0, "error": {**ECC, "ends_job": True}}]
    return node("finished", "failure", code=1, ranks=ranks, **{"writers": [], **status})


@pytest.mark.parametrize(
    ("options", "reports", "sharer"),
    [
        ({}, [stopped(writers=[0]), lost()], None),
        ({"folders": SHARED}, [stopped(writers=[0]), lost(writers=[1])], 0),
        ({"detach": True}, [stopped(), lost()._replace(status={})], None),
        ({"folders": [LAUNCHER], "hosts": 2}, [lost(writers=[0])], LAUNCHER),
    ],
)
def test_a_lost_node_is_replaced_once_it_must_have_stopped(options, reports, sharer):
    job = Job(**options)
    assert job.until_decided(*reports, seconds=10 + 4) is None
    assert job.until_decided(*reports, seconds=3).vacancies == [
        Vacancy(len(reports) - 1, True, sharer)
    ]


def test_a_lost_node_that_is_back_starts_only_after_another_node():
    job = Job(SHARED)
    assert job.until_decided(stopped(), lost(), seconds=12) is None
    launch = job.until_decided(stopped(), stopped())
    assert launch.vacancies == []
    plan = replace(plan_of(2, 1), history=launch.history)
    actions = decide(job.state, model.LaunchPrepared(launch.launch, plan), job.now)
    assert model.Start(plan, later=[1]) in actions


@pytest.mark.parametrize(
    ("options", "reports", "why"),
    [
        ({}, [stopped(), lost(writers=[1], written="last.pt")], "in / (such as last.pt), and"),
        ({}, [stopped(), lost(writers=[1], written="")], "too many files to check"),
        ({"history": {"writers": [1]}}, [stopped(), lost()], "may be the only checkpoint"),
        ({"detach": True}, [stopped(writers=[1]), lost()], "may be the only checkpoint"),
        ({"folders": SHARED}, [stopped(), lost(writers=[1])], "may be the only checkpoint"),
        ({}, [stopped(), lost()._replace(status={})], "may hold the only checkpoint"),
        ({"master_addr": "node0"}, [lost(), stopped()], "--master-addr names this node"),
        ({"detach": True}, [node("finished", writers=[]), lost()], "may still be working"),
        ({"folders": [0], "sync": True}, [lost()], "--sync must keep at least one"),
        ({"folders": [0, 1, 2], "hosts": 4}, [stopped(), lost(), lost()], "only 1 spare left"),
        (
            {"history": {"replaced": [Replacement(0, 1, "old", None, None, 1, 2)]}},
            [stopped(), lost()],
            "none is left",
        ),
    ],
)
def test_why_a_lost_node_is_not(options, reports, why):
    outcome = Job(**options).until_decided(*reports).outcome
    assert (outcome.state, outcome.exit_code) == ("lost", 255)
    assert "no spare takes its place" in outcome.report[0].text and why in outcome.report[0].text


def test_a_node_that_is_back_before_the_launch_keeps_its_place_once_it_has_stopped():
    job = Job()
    assert job.until_decided(stopped(), lost(), seconds=12) is None
    assert job.until_decided(stopped(), node("stopping", "orphaned"), seconds=30) is None
    assert job.until_decided(stopped(), node("finished", "orphaned")).vacancies == []


@pytest.mark.parametrize(
    ("before", "writers", "vacancies"),
    [(None, [], []), (0, [], []), (1, [], [Vacancy(1, False, None)]), (1, [1], [])],
)
def test_only_the_second_hardware_fault_in_a_row_costs_a_node_its_place(before, writers, vacancies):
    job = Job(history={"faulty": before})
    launch = job.until_decided(stopped(), faulty(writers=writers))
    assert (launch.vacancies, launch.history.faulty) == (vacancies, 1)
    assert ("no spare takes its place" in job.said) == bool(writers)


def test_a_node_on_which_the_restart_keeps_failing_is_replaced():
    job, reports = Job(), [stopped(), node("finished", "failure", code=7, writers=[])]
    error = Refused("node1: nvidia-smi failed")
    error.hosts = ("node1",)
    launch = job.until_decided(*reports)
    while not launch.vacancies:
        actions = decide(job.state, model.LaunchFailed(launch.launch, error), job.now)
        at_once = [action for action in actions if isinstance(action, model.Launch)]
        launch = at_once[0] if at_once else job.until_decided(*reports)
    assert launch.vacancies == [Vacancy(1, True, None)] and job.now > 1010


def test_the_history_is_stored_and_names_the_hosts_of_each_attempt():
    replaced = (
        Replacement(1, 1, "ash", None, None, 1, 2),
        Replacement(3, 1, "elm", "kim", 22, 2, 3),
    )
    manifest = Manifest.new("job", spec_of(4))
    manifest.plan = replace(plan_of(2, 3), history=History("why", 1, [0], APART, replaced))
    plan = Manifest.unpack(manifest.pack()).plan
    assert plan == manifest.plan
    assert [plan.nodes_in(n)[1].host for n in range(4)] == ["ash", "elm", "elm", "node1"]
