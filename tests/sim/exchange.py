"""Seeded histories of a job that resumes: `python -m tests.sim.exchange [HISTORIES]`.

The exchange is real on both sides, on real files. What the nodes then have is compared with a model
of a shared disk. Exchanges are cut short at any request, and at any change to a disk.
"""

import asyncio
import contextlib
import itertools
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from sshlaunch.coordinator.prepare.exchange import Exchange, Party
from sshlaunch.node import sharing
from sshlaunch.node.copy import exchange as node_side
from sshlaunch.node.copy.reading import Reading
from sshlaunch.plan.folders import SharedRoot
from sshlaunch.spec.model import Host
from sshlaunch.wire import errors, frames
from sshlaunch.wire.copy import Read
from sshlaunch.wire.link import Dispatcher

NODES, STARTS = range(4), 8
CHECKPOINTS = ["last.pt", "step1/a", "step1/b", "step2/a", "step2/deep/b"]
LOGS = ["train.log", "step1/metrics"]
CHANGES = ["replace", "rename", "link", "unlink", "rmdir", "mkdir", "utime", "pwrite"]


class Killed(BaseException):
    pass


class Fuse:
    """Burns at one of the steps that pass it. Nothing passes after that."""

    def __init__(self, steps):
        self.left = steps

    def guard(self, step):
        def guarded(*arguments, **options):
            self.left -= 1
            if self.left < 0:
                raise Killed
            return step(*arguments, **options)

        return guarded


class NodeLink:
    """A node's handlers, reached through the real encoding."""

    def __init__(self, fuse):
        def in_order(handler):
            return lambda request, reply: reply(handler(request))

        copying = SimpleNamespace(worker=SimpleNamespace(in_order=in_order), relay=None)
        self.node = node_side.Exchange(copying, None)
        dispatcher = Dispatcher(*self.node.routes(), Read.answered_by(Reading().read))
        self.dispatch = fuse.guard(dispatcher.dispatch)

    def call(self, request):
        answer = asyncio.get_running_loop().create_future()

        def reply(outcome):
            assert not isinstance(outcome, Exception), repr(outcome)
            answer.set_result(carried(outcome))

        fields = carried(request.message())
        try:
            self.dispatch(fields.pop("op"), fields, reply)
        except Killed:
            answer.set_exception(errors.Unreachable("it was killed"))
            answer.exception()
        return answer


def carried(message):
    ((_, payload),) = frames.Decoder().feed(frames.encode(message))
    return frames.decode(payload)


class History:
    def __init__(self, seed, top):
        self.dice, self.clock = random.Random(seed), itertools.count(1)
        self.folders = [Path(top, f"n{node}") for node in NODES]
        self.disk = {}  # the shared disk: name -> content
        self.wrote = {}  # (node, name) -> what a job last wrote there, and has not deleted
        self.deleted = set()  # (node, log)
        self.ranks, self.counts = [], Counter()

    def run(self):
        for _ in range(STARTS):
            earlier = self.ranks
            if not earlier or self.dice.random() < 0.4:
                self.ranks = self.dice.sample(NODES, self.dice.randint(1, len(NODES)))
            givers = [node for node in earlier if node not in self.ranks]
            while self.dice.random() < 0.5 and not self.exchange(givers, self.some_steps()):
                self.counts["exchanges cut short"] += 1
                self.check_that_nothing_is_lost()
            before = {(node, name): self.read(node, name) for node in NODES for name in LOGS}
            assert self.exchange(givers, sys.maxsize)
            self.check_that_nothing_is_lost()
            self.check_checkpoints()
            self.check_logs(givers, before)
            self.train()
        return self.counts

    def some_steps(self):
        return self.dice.randrange(self.dice.choice([20, 60, 150]))

    def exchange(self, givers, steps):
        fuse = Fuse(steps)
        parties = [
            Party(NodeLink(fuse), Host(f"n{node}"), str(self.folders[node]), node in givers)
            for node in (*self.ranks, *givers)
        ]
        starter = {"job": "j", "name": "j", "series": "j"}
        root = SharedRoot(None, ())
        exchange = Exchange(None, root, parties, starter, lambda notice: None, is_beside=False)
        try:
            with mock.patch.multiple(os, **{one: fuse.guard(getattr(os, one)) for one in CHANGES}):
                asyncio.run(exchange.run())
        except errors.LaunchError:
            assert fuse.left < 0
        finally:
            sharing.remove_all()
            for root in (one for party in parties for one in party.link.node._roots.values()):
                root.close()
        return fuse.left >= 0

    def train(self):
        for name in self.dice.sample(CHECKPOINTS, self.dice.randrange(4)):
            node = self.dice.choice(self.ranks)
            if self.dice.random() < 0.7:
                self.disk[name] = self.write(node, name)
            elif self.delete(node, name):
                self.disk.pop(name, None)
        for name in LOGS:
            is_known = any((node, name) in self.wrote for node in self.ranks)
            if len(self.ranks) > 1 and self.dice.random() < 0.4:
                many = self.dice.randint(1 if is_known else 2, len(self.ranks))
                for node in self.dice.sample(self.ranks, many):
                    self.write(node, name)
                    self.deleted.discard((node, name))
            elif self.dice.random() < 0.2 and self.delete(node := self.ranks[-1], name):
                self.deleted.add((node, name))

    def write(self, node, name):
        path, now = self.folders[node] / name, next(self.clock)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(now))
        wrong_clock = self.dice.choice([0, 10**6]) + now
        os.utime(path, (wrong_clock, wrong_clock))
        self.wrote[node, name] = str(now)
        return str(now)

    def delete(self, node, name):
        with contextlib.suppress(FileNotFoundError):
            (self.folders[node] / name).unlink()
            self.wrote.pop((node, name), None)
            self.counts["deletions"] += 1
            return True
        return False

    def read(self, node, name):
        path = self.folders[node] / name
        return path.read_text() if path.exists() else None

    def check_that_nothing_is_lost(self):
        """What a job wrote may only give way to a later version."""
        for (node, name), content in list(self.wrote.items()):
            now = self.read(node, name)
            if now != content:
                aside = self.folders[node].glob(f"set-aside/*/{name}")
                is_aside = content in map(Path.read_text, aside)
                is_newer = name in CHECKPOINTS and now and int(now) > int(content)
                assert is_aside or is_newer, f"n{node} has lost {name}"
                del self.wrote[node, name]

    def check_checkpoints(self):
        for name in CHECKPOINTS:
            for node in self.ranks:
                now = self.read(node, name)
                own = self.wrote.get((node, name))
                allowed = [self.disk[name]] if name in self.disk else [None, own]
                assert now in allowed, f"n{node} has {now} in {name}, unlike a shared disk"
                self.counts["copies"] += now not in (None, own)
            if name in self.disk:
                times = {(self.folders[node] / name).stat().st_mtime_ns for node in self.ranks}
                assert len(times) == 1, f"{name} has different times"
        for node in self.ranks:
            assert not list(self.folders[node].rglob(".sshlaunch*")), "a draft is left"

    def check_logs(self, givers, before):
        for name in LOGS:
            order = (*self.ranks, *givers)
            writers = [node for node in order if (node, name) in self.wrote]
            if not any(before[node, name] for node in order):  # the name begins anew
                self.deleted -= {(node, name) for node in order}
            for node in self.ranks:
                now = self.read(node, name)
                if (node, name) in self.deleted:
                    assert now is None, f"{name} has come back on n{node}"
                elif writers and before[node, name] is None and now is not None:
                    assert now == self.wrote[writers[0], name], f"{name} is not the lowest rank's"
                    self.counts["logs of the lowest rank"] += 1


def run_many(seeds):
    counts = Counter()
    for seed in seeds:
        top = tempfile.mkdtemp(dir="/dev/shm")
        try:
            with mock.patch.dict(os.environ, HOME=top):
                counts += History(seed, top).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        finally:
            shutil.rmtree(top)
    return counts


if __name__ == "__main__":
    print(dict(run_many(range(int(sys.argv[1]) if sys.argv[1:] else 2000))), "and no violation")
