"""The parts with which a handle makes sure that its job has a coordinator."""

import asyncio
import pkgutil

import pytest

import sshlaunch
from sshlaunch.coordinator.lifecycle.decide import stopped_by_user
from sshlaunch.jobs import control, daemon
from sshlaunch.jobs.record import Record, Stored, unlock
from sshlaunch.jobs.stand_by import StandBy
from sshlaunch.jobs.stored import StoredJob
from sshlaunch.plan.manifest import Manifest
from sshlaunch.wire.control import Coordinate
from sshlaunch.wire.errors import OtherVersion


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    record = Record("a0000001")
    record.save(Stored(Manifest.new(record.id, sshlaunch.make_spec(local=1, command=["true"]))))
    return record


@pytest.fixture
def successors(record, monkeypatch):
    async def exit_at_once(record, lock, request):
        unlock(lock)

    monkeypatch.setattr(daemon, "run_daemon", exit_at_once)
    return daemon.Successors(record, [])


def start(successors):
    return asyncio.run(successors.start(Coordinate()))


def test_daemons_that_keep_exiting_are_given_up(successors):
    assert [start(successors) for _ in range(4)] == [True, True, True, False]


def test_only_the_error_of_our_own_daemon_is_raised(record, successors):
    record.note_last_error(OtherVersion("why", "how"))
    assert start(successors)
    with pytest.raises(OtherVersion, match="why"):
        start(successors)


def test_no_daemon_starts_while_another_process_has_the_lock(record, successors):
    lock = record.try_lock()
    assert (start(successors), successors.started) == (True, 0)
    unlock(lock)


def test_a_noted_verdict_counts_only_while_the_coordinator_does_not_answer(record):
    async def main():
        stand_by = StandBy(StoredJob(record))
        assert await stand_by.verdict() is None
        record.note_verdict(stopped_by_user(143))
        async with control.serve_control(record, None):
            assert await stand_by.verdict() is None
        assert (await stand_by.verdict()).exit_code == 143

    asyncio.run(main())


def test_no_module_hides_a_public_name():
    modules = {one.name for one in pkgutil.iter_modules(sshlaunch.__path__)}
    assert modules.isdisjoint(sshlaunch.__all__)
