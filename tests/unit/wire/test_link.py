"""Requests, errors and descriptors on a link, and the answers to a daemon's three troubles."""

import asyncio
import os
import socket
import tempfile

import pytest

from sshlaunch.service import Server, Service
from sshlaunch.tasks import in_thread
from sshlaunch.wire import errors, local
from sshlaunch.wire.link import Dispatcher, Link, Request
from sshlaunch.wire.local import BlockingLink


class Add(Request):
    first: int
    second: int = 1


class Hand(Request):
    fds: list


class Joined(Link):
    def __init__(self, other=None):
        super().__init__()
        self.other = other
        if other:
            other.other = self

    def _write(self, data, fds):
        for start in range(0, len(data), 7):
            self.other.feed(data[start : start + 7])


def outcome_of(request, *routes, **features):
    ours, outcomes = Joined(Joined()), []
    ours.other.dispatcher = Dispatcher(*routes, **features)
    ours.ask(request, outcomes.append)
    (outcome,) = outcomes
    return outcome


def add(request):
    return {"sum": request.first + request.second, "data": b"\n\0"}


def raising(error):
    def answer(request):
        raise error

    return Add.answered_by(answer)


def test_a_request_has_its_defaults_and_its_reply_has_its_bytes():
    assert outcome_of(Add(first=2), Add.answered_by(add)) == {"sum": 3, "data": b"\n\0"}


def test_a_feature_is_loaded_only_for_its_own_requests():
    features = {"test_link": lambda: [Add.answered_by(add)], "other": pytest.fail}
    assert outcome_of(Add(first=2, second=2), **features)["sum"] == 4


@pytest.mark.parametrize("kind", [errors.LaunchError, errors.NoRoom, errors.LoginRefused])
def test_an_error_arrives_whole(kind):
    sent = kind("what", "how", temporary=True, about="setup")
    got = outcome_of(Add(first=0), raising(sent))
    assert (type(got), vars(got)) == (kind, vars(sent))


@pytest.mark.parametrize(
    ("sent", "route", "words"),
    [
        (Hand(fds=[]), Add.answered_by(add), "does not know the request 'test_link.Hand'"),
        (Add(), Add.answered_by(add), "has no first"),
        (Add(first="1"), Add.answered_by(add), "TypeError"),
        (Add(first=0), raising(FileNotFoundError(2, "No such file", "/a")), "/a: No such file"),
    ],
)
def test_any_other_fault_is_a_refusal(sent, route, words):
    error = outcome_of(sent, route)
    assert (type(error), words in error.message) == (errors.Refused, True)


def test_a_handler_can_give_up_its_request_and_all_that_follows():
    sent, session, unread = bytearray(), Link(), []
    sender = Link()
    sender._write = lambda data, fds: sent.extend(data)
    for number in range(3):
        sender.send(Add(first=number))
    session.dispatcher.add(Add.heard_by(lambda _: unread.append(session.take_unread())))
    session.feed(bytes(sent[:-4]))
    assert unread == [sent[:-4]]


def test_each_request_gets_its_own_descriptors():
    ours, theirs = map(BlockingLink, socket.socketpair())
    pipes = [os.pipe() for _ in range(3)]
    with ours, theirs:
        ours.send(Hand(fds=[pipes[0][1]]))
        ours.send(Hand(fds=[pipes[1][1], pipes[2][1]]))
        got = [theirs.expect(Hand)[0].fds for _ in range(2)]
    assert [len(fds) for fds in got] == [1, 2]
    for fd, pipe in zip([*got[0], *got[1]], pipes, strict=True):
        assert os.path.sameopenfile(fd, pipe[0]) and not os.get_inheritable(fd)
        for one in (fd, *pipe):
            os.close(one)


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as short:
        yield local.versioned(f"{short}/socket")


def test_a_daemon_is_found_after_its_socket_was_deleted_and_may_work_past_the_patience(path):
    async def slowly(request):
        await asyncio.sleep(4)
        return add(request)

    async def main():
        route = lambda link: link.dispatcher.add(Add.served_by(server.in_task(slowly)))  # noqa: E731
        server = Server(lambda: path, route)
        async with server.serving():
            os.unlink(path)
            return await in_thread(lambda: Service(lambda: path, lambda: True, 3).ask(Add(first=1)))

    assert asyncio.run(main())["sum"] == 2
    assert os.listdir(os.path.dirname(path)) == []


def test_a_silent_daemon_is_frozen_and_a_missing_one_is_not(path):
    daemon = Service(lambda: path, lambda: False, 0.1)
    with pytest.raises(FileNotFoundError):
        daemon.ask(Add(first=1))
    with local.Listener(path).socket, pytest.raises(local.Frozen):
        daemon.ask(Add(first=1))


@pytest.mark.parametrize("name", ["socket", "socket.1", "socket.99"])
def test_another_version_is_named_only_while_it_listens(path, name):
    with local.Listener(f"{os.path.dirname(path)}/{name}").socket:
        with pytest.raises(errors.OtherVersion) as caught:
            local.connect(path)
        assert caught.value.pid == os.getpid()
    with pytest.raises(FileNotFoundError):
        local.connect(path)
