"""Seeded histories of one project's job folders: `python -m tests.sim.folders [HISTORIES]`.

The rules and the nodes' code are real, on real files and locks. The launchers and the jobs are
models. Some hosts share a home, and each launcher knows only its own jobs.
"""

import contextlib
import hashlib
import itertools
import os
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from sshlaunch.coordinator.prepare.folder import known_orders, look_request
from sshlaunch.files.digests import hash_in, make_digest
from sshlaunch.node.folder import requests
from sshlaunch.node.folder.orders import OrderFile
from sshlaunch.node.folder.place import JobFolder, root_for
from sshlaunch.node.folder.use import FolderUse
from sshlaunch.plan import jobfolder, ranks
from sshlaunch.spec.model import Command, Continued, Host, JobSpec, Origin, Queued
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.folder import CommitCode, ReadCode, RemoveFolder, SetHold, TakeFolder

HOSTS = [Host(f"n{number}") for number in range(4)]
FILES = ["train.py", "config", "pkg/a.py", "pkg/b.py"]
STEPS = 60


@dataclass(eq=False)
class Job:
    id: str
    launcher: int
    spec: JobSpec
    code: dict | None  # None for a job with --in, until it has started
    state: str = "queued"
    folder: str | None = None
    hosts: list = field(default_factory=list)
    uses: dict = field(default_factory=dict)  # by host: its agent's hold on the folder
    order_time: float | None = None
    attempt: int = 0
    writers: set = field(default_factory=set)
    heard: set = field(default_factory=set)  # (host, rank): it knows that the rank has written

    @property
    def series(self):
        return self.spec.continues.series if self.spec.continues else self.id


class History:
    def __init__(self, seed, top):
        self.dice = dice = random.Random(seed)
        homes = dice.choice(["abcd", "abcd", "aaaa", "aacd"])
        self.homes = {host: Path(top, home) for host, home in zip(HOSTS, homes, strict=True)}
        self.project = dict.fromkeys(FILES, "0")
        self.jobs, self.down, self.clock = [], set(), itertools.count(1)
        self.outputs = {}  # (home, folder, name) -> its content, and the jobs that have written it
        self.last = {}  # folder -> the last job that has brought code there and started
        self.counts = Counter()

    def run(self):
        steps = [self.edit, self.launch, self.launch, self.submit, self.turn, self.turn, self.write]
        steps += [self.write, self.end, self.end, self.restart, self.reboot, self.cut, self.remove]
        try:
            for _ in range(STEPS):
                self.dice.choice(steps)()
                self.check()
        finally:
            for use in (use for job in self.jobs for use in job.uses.values()):
                use.release()
        return self.counts

    # What happens.

    def edit(self):
        name = self.dice.choice(FILES)
        self.project[name] = str(self.dice.randrange(3))
        if name.startswith("pkg") and self.dice.random() < 0.3:
            del self.project[name]

    def launch(self):
        if job := self.new_job(is_queued=False):
            self.start(job)
            job.state = "ended" if job.state == "queued" else job.state

    def submit(self):
        job = self.new_job(is_queued=True)
        if job and job.spec.continues:
            hold = {"id": job.id, "jobs": [job.id], "name": job.id, "queue": str(job.launcher)}
            hold |= {"continues": job.spec.continues.job, "time": job.spec.queued.time}
            job.held = [host for host in job.spec.hosts if host not in self.down]
            for host in job.held:
                with self.on(host):
                    requests.set_hold(SetHold(name=job.spec.continues.folder, root=None, hold=hold))

    def turn(self):
        if job := self.pick("queued"):
            self.start(job)

    def write(self):
        job = self.pick("running")
        for rank, host in enumerate(job.hosts if job else ()):
            if host in job.uses and self.dice.random() < 0.6:
                name = self.dice.choice([f"ckpt/{rank}", f"ckpt/{rank}", "config", job.id])
                path, content = self.path(host, job.folder) / name, f"{job.id} {next(self.clock)}"
                path.parent.mkdir(exist_ok=True)
                path.write_text(content)
                os.utime(path, ns=(0, next(self.clock)))
                key = self.homes[host], job.folder, name
                self.outputs[key] = content, {*self.outputs.get(key, ("", ()))[1], job}
                job.writers.add(rank)
                job.heard |= {(one, rank) for one in job.uses}
                self.tell_of_writers(job)

    def end(self):
        if job := self.pick("running"):
            job.state = "ended"
            self.leave(job.uses)

    def reboot(self):
        host = self.dice.choice(HOSTS)
        for job in self.jobs:
            if use := job.uses.pop(host, None):
                use.release()

    def cut(self):
        self.down = set(self.dice.sample(HOSTS, self.dice.choice([0, 0, 1])))

    def restart(self):
        """A host that is down and has no outputs gives way to a spare."""
        if not (job := self.pick("running")):
            return
        uses, hosts = {}, list(job.hosts)
        try:
            for rank, host in enumerate(job.hosts):
                if host in self.down:
                    hosts[rank] = self.spare_for(job, rank, uses)
            for host in hosts:
                with self.on(host):
                    folder = JobFolder(str(self.path(host, job.folder)))
                    if not os.path.isdir(folder.path):
                        raise Refused("it has been removed")
                    uses.setdefault(host, FolderUse()).enter(folder, job.id, is_restart=True)
        except Refused:
            job.state = "ended"
            self.leave(uses)
            self.leave(job.uses)
            return
        self.leave(job.uses)
        job.uses, job.hosts, job.attempt = uses, hosts, job.attempt + 1
        self.begin(job)
        self.counts["restarts"] += 1

    def remove(self):
        if not (job := self.pick("ended")) or not job.hosts:
            return
        job.state = "removed"
        for host in set(job.hosts) - self.down:
            with self.on(host):
                path = str(self.path(host, job.folder))
                request = RemoveFolder(
                    path=path, jobs=[job.id], is_shared_with_unnoted=False, void_holds=[]
                )
                if requests.remove(request)["may_pass"]:
                    continue
            for key, (content, makers) in list(self.outputs.items()):
                is_named = all(one.state == "removed" for one in makers)
                if (
                    key[:2] == (self.homes[host], job.folder)
                    and is_named
                    and not self.has(key, content)
                ):
                    del self.outputs[key]
                    self.counts["removed outputs"] += 1

    # A launcher's steps.

    def new_job(self, is_queued):
        dice, launcher, job_id = self.dice, self.dice.randrange(2), f"j{next(self.clock)}"
        hosts = dice.sample(HOSTS, dice.choice([2, 3, 4, 4, 4]))
        spec = JobSpec(Command("text", ("",)), tuple(hosts), Origin("/proj", "/", ()), sync=True)
        spec = replace(spec, nnodes=dice.choice([1, 2, 2, 2]), fresh=dice.random() < 0.1)
        earlier = self.pick("ended", "running")
        if earlier and earlier.hosts and dice.random() < (0.7 if is_queued else 0.25):
            logins = tuple(host.login for host in earlier.hosts)
            continues = Continued(earlier.id, earlier.series, 0, earlier.folder, logins, (0, 1))
            spec = replace(earlier.spec, continues=continues, fresh=False, queued=None)
            if not is_queued or dice.random() < 0.5:
                spec = replace(spec, in_job=earlier.id, hosts=tuple(earlier.hosts), nnodes=None)
                spec = replace(spec, sync=dice.random() < 0.3)
        if is_queued:
            spec = replace(spec, queued=Queued(job_id, "", (), (), None, next(self.clock)))
        self.jobs.append(Job(job_id, launcher, spec, dict(self.project) if spec.sync else None))
        return self.jobs[-1]

    def start(self, job):
        spec, uses = job.spec, {}
        try:
            choice, hosts, has_outputs = self.choose(job)
            for host in hosts:
                with self.on(host):
                    uses[host] = FolderUse()
                    if spec.sync:
                        self.send(uses[host], job, choice, job.code)
                    elif (path := self.path(host, choice.name)).is_dir():
                        uses[host].enter(JobFolder(str(path)), job.id)
                    else:
                        raise Refused("it has been removed")
        except Refused as refusal:
            self.counts[f"refusals ({type(refusal).__name__})"] += 1
            self.leave(uses)
            return
        job.folder, job.hosts, job.uses, job.state = choice.name, hosts, uses, "running"
        job.writers, job.order_time = has_outputs, None if spec.in_job else next(self.clock)
        self.check_outputs_are_found(job)
        job.code = job.code if spec.sync else None
        job.found = {self.homes[host]: self.code_in(host, job.folder) for host in hosts}
        self.check_hold(job)
        if not spec.in_job:
            self.last[job.folder] = job
        self.begin(job)
        self.counts["continuing starts" if spec.continues else "starts"] += 1

    def choose(self, job):
        spec, name = job.spec, jobfolder.wanted_name(job.spec, job.id)
        views = {}
        for index, host in enumerate(spec.hosts):
            if host not in self.down:
                with self.on(host):
                    views[index] = requests.look(look_request(spec, host, name))["folders"]
        choice = jobfolder.Choice(name, "own")
        if spec.sync:
            choice = jobfolder.choose_folder(
                spec, self.asker(job), {str(n): views[n] for n in views}
            )
        answers = {
            index: next((one for one in states if one["name"] == choice.name), None)
            for index, states in views.items()
        }
        wanted, logins = spec.nnodes or len(spec.hosts), [host.login for host in spec.hosts]
        kept = ranks.keep_ranks(logins, answers, known_orders(spec, answers.values()), wanted)
        fit = [index for index in answers if kept.admits(logins[index], answers[index])]
        self.dice.shuffle(fit)  # the order in which they connect
        chosen = sorted(fit, key=lambda index: index not in kept.hosts)[:wanted]
        if jobfolder.overwritten(spec, list(filter(None, answers.values()))):
            raise Refused("overwritten")
        if kept.absent or len(chosen) < wanted or not set(kept.held) <= set(chosen):
            raise Refused("outputs would be left behind")
        chosen = kept.arrange(chosen)
        with_outputs = {r for r, i in enumerate(chosen) if answers[i] and answers[i]["has_outputs"]}
        return choice, [spec.hosts[index] for index in chosen], with_outputs

    def asker(self, job):
        def standing(job_id):
            other = next(one for one in self.jobs if one.id == job_id)
            if other.launcher != job.launcher or other.state == "removed":
                return "unknown"
            return "ended" if other.state == "ended" else "going"

        queued = job.spec.queued
        return jobfolder.Asker(job.id, queued and queued.time, str(job.launcher), standing)

    def send(self, use, job, choice, code):
        sha = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in code.items()}
        files = {name: make_digest(sha[name], 0o644) for name in code}
        contents = {hash_in(files[name]): code[name] for name in code}
        folders = {"pkg": 0o755} if any(name.startswith("pkg") for name in code) else {}
        taken = use.take(
            TakeFolder(
                name=choice.name,
                root=None,
                kind=choice.kind,
                job=job.id,
                code={
                    "files": files,
                    "links": {},
                    "folders": folders,
                    "ignored": [],
                    "origins": [],
                },
                sizes={key: len(text) for key, text in contents.items()},
                pulled=[],
                stores_code=True,
                later_holds=list(choice.later_holds),
                void_holds=list(choice.void_holds),
            )
        )
        if taken["is_busy"]:
            raise Refused("another job has the folder")
        for content in taken["wanted"]:
            Path(taken["staging"], content).write_text(contents[content])
        use.commit(CommitCode())

    def spare_for(self, job, rank, uses):
        stays = [host for host in job.hosts if host not in self.down]
        spares = [host for host in job.spec.hosts if host not in (*job.hosts, *self.down)]
        if rank in job.writers or not (stays and spares and job.code):
            raise Refused("no spare takes its place")
        with self.on(stays[0]):
            path = self.path(stays[0], job.folder)
            FolderUse.close(self.entered(JobFolder(str(path)), job))
            stored = requests.read_code(ReadCode(workdir=str(path)))
        files = stored["code"]["files"]
        code = {name: Path(stored["store"], hash_in(files[name])).read_text() for name in files}
        with self.on(spares[0]):
            uses[spares[0]] = FolderUse()
            self.send(uses[spares[0]], job, jobfolder.Choice(stored["name"], stored["kind"]), code)
        job.found.setdefault(self.homes[spares[0]], self.code_in(spares[0], job.folder))
        self.counts["spares"] += 1
        return spares[0]

    def entered(self, folder, job):
        if not os.path.isdir(folder.path):
            raise Refused("it has been removed")
        use = FolderUse()
        use.enter(folder, job.id, is_restart=True)
        return use

    def begin(self, job):
        for host, use in job.uses.items():
            run = {"job": job.id, "name": job.id, "series": job.series}
            with self.on(host):
                use.note_start(run, use.record.folder.path)
        self.tell_of_writers(job)

    def tell_of_writers(self, job):
        order = {"time": [job.order_time, job.attempt], "series": job.series}
        order |= {"logins": [host.login for host in job.hosts], "writers": sorted(job.writers)}
        for host, use in job.uses.items() if job.order_time else ():
            sharers = [one.login for one in job.hosts if self.homes[one] == self.homes[host]]
            file = OrderFile(use.record.folder.file(".order"))
            if not file.order or file.order["time"] <= order["time"]:
                file.begin(order, sharers)

    def leave(self, uses):
        while uses:
            host, use = uses.popitem()
            with self.on(host):
                use.close()

    # The invariants.

    def check(self):
        for job in (job for job in self.jobs if job.state == "running"):
            for host in job.uses:
                now = self.code_in(host, job.folder)
                wanted = job.found[self.homes[host]] if job.code is None else job.code
                assert "train.py" in now, f"{job.id} has no code on {host.host}"
                for name in {*now, *wanted}:
                    texts = now.get(name, ""), wanted.get(name, "")  # `rm` may have taken it since
                    is_by_a_job = name == "config" and any(one.startswith("j") for one in texts)
                    assert is_by_a_job or now.get(name) == wanted.get(name), (
                        "the code is not the job's"
                    )
        for key, (content, _) in list(self.outputs.items()):
            assert self.has(key, content), f"an output is lost: {key[1:]}"
            home, folder, name = key
            if name == "config" and Path(self.root(home), folder, name).read_text() != content:
                self.outputs[home, folder, f"{name} {content}"] = self.outputs.pop(key)
                self.counts["outputs set aside"] += 1

    def check_outputs_are_found(self, job):
        """Each rank has the checkpoint that it had, if the job could know of it."""
        earlier, continues = self.last.get(job.folder), job.spec.continues
        if continues:
            series = [one for one in self.jobs if one.series == job.series and one.hosts]
            earlier = next(one for one in series if one.id == continues.job)
            for (home, folder, name), (content, makers) in self.outputs.items():
                is_there = folder == job.folder and home in map(self.homes.get, job.hosts)
                if is_there and earlier in makers and name != "config" and " " not in name:
                    writer = next(one for one in makers if one.id == content.split()[0])
                    is_beside = writer.series == job.series or writer.state == "running"
                    assert is_beside or self.have_met(writer, series), "it continues another's work"
            if len([one for one in series if not one.spec.in_job]) > (1 if job.spec.in_job else 2):
                return  # the series has moved on since
        if not earlier or len(earlier.hosts) != len(job.hosts):
            return
        for rank, (was, now) in enumerate(zip(earlier.hosts, job.hosts, strict=True)):
            made = self.outputs.get((self.homes[was], job.folder, f"ckpt/{rank}"))
            asked = set(job.spec.hosts) - self.down
            is_known = continues or any((host, rank) in earlier.heard for host in asked)
            if made and is_known and earlier in made[1] and earlier.state != "removed":
                # If hosts shared a home, one of them is enough: the exchange does the rest.
                sharers = [one for one in earlier.hosts if self.homes[one] == self.homes[was]]
                homes = map(self.homes.get, job.hosts if sharers[1:] else [now])
                assert self.homes[was] in homes, f"rank {rank} has left its checkpoint"
                self.counts["ranks that found their checkpoints"] += 1

    def have_met(self, writer, series):
        """Whether a job of the series ran beside the writer, so that either may have written."""
        return any(one.spec.in_job and one.folder == writer.folder for one in series[1:-1])

    def check_hold(self, job):
        """No job of another series has brought code since a job with a hold was queued."""
        last, held = self.last.get(job.folder), getattr(job, "held", ())
        if job.spec.queued and last and last.series != job.series and not last.spec.queued:
            is_later = int(last.id[1:]) > job.spec.queued.time
            assert not (is_later and set(last.hosts) & set(held)), "a hold was passed over"

    # Helpers.

    @contextlib.contextmanager
    def on(self, host):
        before, os.environ["HOME"] = os.environ["HOME"], str(self.homes[host])
        try:
            yield
        finally:
            os.environ["HOME"] = before

    def root(self, home):
        with self.on(next(host for host in HOSTS if self.homes[host] == home)):
            return root_for(None)

    def path(self, host, folder):
        return Path(self.root(self.homes[host]), folder)

    def code_in(self, host, folder):
        paths = {name: self.path(host, folder) / name for name in FILES}
        return {name: path.read_text() for name, path in paths.items() if path.exists()}

    def has(self, key, content):
        top, name = Path(self.root(key[0]), key[1]), key[2].split()[0]
        paths = [top / name, *top.glob(f"set-aside/*/{name}")]
        return any(path.exists() and path.read_text() == content for path in paths)

    def pick(self, *states):
        jobs = [job for job in self.jobs if job.state in states]
        return self.dice.choice(jobs) if jobs else None


def run_many(seeds):
    total = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as top:
            try:
                total += History(seed, top).run()
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {error}") from error
    return total


if __name__ == "__main__":
    histories = int(sys.argv[1]) if sys.argv[1:] else 2000
    print(f"{histories:,} histories of job folders: {dict(run_many(range(histories)))}")
