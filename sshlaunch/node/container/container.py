"""The container in which a job runs: surveyed before the start, and removed after the end.

The job must run in the same container as --setup, which may install things. But a container gets
its GPUs when it starts, and GPUs are leased only after the survey. So on a node with GPUs, the
survey uses a provisional container and skips the setup. Then `enter` starts the job's own
container.
"""

from __future__ import annotations

import glob
import os
import pwd
import stat
import sys
import threading
import time
from typing import TYPE_CHECKING, Callable, Iterator, Sequence

from ...files import locations
from ...wire.channel import LocalChannel
from ...wire.container import FindInodes, ListGpus, Reaped, Spawn, SurveyInside, Terminated, Which
from ...wire.errors import Refused
from ...wire.prepare import ContainerFacts, ContainerRequest, Inspect, Inspection, JobFacts, Survey
from .. import processes, programs
from ..settings import read_settings
from . import images, mounts, removal, runtimes
from .instance import SPAWN_PATIENCE, Instance, StartFailure, write_init
from .mounts import UNKNOWN_COPY, Bind
from .unsaved import UnsavedFiles

if TYPE_CHECKING:
    from ...wire.link import R, Request
    from ...wire.status import Objection
    from ..loop import Loop
    from ..paths import AttemptFolder

HELPER_PATIENCE = 3.0  # time for the runtime's own processes to clean up
# Variables that describe the node's own network, which an image cannot know.
NODES_SETTINGS = ("NCCL_IB_", "NCCL_SOCKET_", "NCCL_P2P_", "GLOO_SOCKET_")


class Container:
    def __init__(
        self,
        folder: AttemptFolder,
        login_env: dict[str, str],
        on_pull: Callable[[str | None], object],
    ) -> None:
        """`on_pull` is called with the progress of a pull, and with None when the pull ends."""
        self.env: dict[str, str] = {}  # the job's environment
        self.workdir = ""  # the folder in which the setup ended
        self.pid = 0  # the pid of the container's init
        self._folder = folder
        self._files = f"{folder.scratch}/container"
        self._login_env = login_env
        self._on_pull = on_pull
        self._instance: Instance | None = None
        self._unsaved: UnsavedFiles | None = None
        self._starts = 0
        self._is_cancelled = False
        self._cpus = _own_cpus()
        processes.spare(removal.PODMANS_OWN)

    def survey(
        self,
        request: Survey,
        wanted: ContainerRequest,
        workdir: str,
        root: str,
        has_gpus: bool,
    ) -> JobFacts:
        """`root` is the folder to mount, which holds `workdir`."""
        if sys.platform != "linux":
            raise Refused("a job can run in a container only on Linux", "leave out --image")
        self._request, self._wanted, self._start = request, wanted, workdir
        asked = wanted["mounts"]
        if wanted["lacks_copy"]:
            self._start = root = "/"
            asked = [one for one in asked if one[0].startswith(("/", "~"))]
        if wanted["is_early"]:
            asked = [one for one in asked if os.path.exists(mounts.source_of(one[0], self._start))]
        self._binds = binds = mounts.asked_for(asked, self._start, root)
        env = self._login_env
        base = None if wanted["lacks_copy"] else workdir
        image = images.find_image(wanted["image"], wanted["runtime"], env, base, wanted["is_early"])
        write_init(self._files)
        removal.note(self._folder.container, [])
        if image.is_missing and not wanted["only_looks"]:
            try:
                image = images.pull(image, env, f"{self._files}/log", self._note_progress)
            finally:
                self._on_pull(None)
        self._image = image
        self._identity = {**_user(), **mounts.add_home(binds, wanted["image"], self._files)}
        python, self._init_words = mounts.own_python()
        ours = locations.private_root()  # it has the agent's socket, the hook and MPS's pipes
        shared = [Bind(path, path) for path in ("/tmp", ours)]
        everything = {one.target: one for one in (*shared, *python, *binds)}
        self._setting = runtimes.Setting(
            job=self._folder.job,
            folder=self._start,
            binds=[everything[target] for target in sorted(everything)],
            uid=os.getuid(),
            gids=list(dict.fromkeys([os.getgid(), *os.getgroups()])),
            is_rootless=images.is_rootless(image, env),
            has_infiniband=any(map(_is_device, glob.glob("/dev/infiniband/*"))),
            arguments=wanted["arguments"],
        )
        return self._look(is_provisional=has_gpus and wanted["may_lease"])

    def enter(self, gpus: Sequence[tuple[int, str]]) -> JobFacts:
        """Start the job's own container with its leased GPUs, after a provisional survey."""
        self._setting = self._setting._replace(gpus=gpus)
        if self._wanted["only_looks"]:  # a dry run has leased no GPUs, and must not touch them
            about = self._describe(not self._image.is_missing, False, None)
            return {**self._facts, "container": about}
        return self._look(is_provisional=False)

    def inspect(self, request: Inspect) -> Inspection:
        found: Inspection = self._call(request)
        return {**found, "user": self._identity["USER"]}

    def which(self, name: str) -> str | None:
        return self._call(Which(name=name), SPAWN_PATIENCE)["path"]

    def spawn(self, argv: list[str], env: dict[str, str], stdio: tuple[int, int, int]) -> int:
        cpus = _own_cpus()  # the agent has pinned itself, for the job to inherit
        pinned = cpus if cpus != self._cpus else []
        request = Spawn(argv=argv, env=env, cpus=pinned, fds=list(stdio))
        spawned = self._call(request, SPAWN_PATIENCE)
        if spawned["errno"]:
            raise OSError(spawned["errno"], os.strerror(spawned["errno"]))
        return spawned["pid"]

    def watch(
        self, loop: Loop, on_exit: Callable[[int, int], object], on_loss: Callable[[str], object]
    ) -> None:
        """`on_exit` gets the pid and the code of each process that init has reaped."""
        assert self._instance
        news = LocalChannel(loop, self._instance.news.dup())

        def closed() -> None:
            if not self._is_cancelled:
                self.pid = 0
                processes.look_below(None)
                processes.claim_strays(self._folder.socket)
                on_loss("its container was killed")

        news.on_close = closed
        news.dispatcher.add(
            Reaped.heard_by(lambda reaped: on_exit(reaped.pid, reaped.code)),
            Terminated.heard_by(lambda _: on_loss("its container was stopped from outside")),
        )

    def watch_files(self) -> None:
        """Call before the start, so that `remove` can tell which files the job has written."""
        if self._image.runtime.remove:  # Apptainer's file system is read-only
            self._unsaved = UnsavedFiles(self.pid)

    def remove(
        self, node: int, warn: Callable[[str], object], fail: Callable[[str, str, str], object]
    ) -> Iterator[float]:
        """Remove the container after the job's processes have ended. Yields pauses."""
        warnings: list[str | None] = []
        losses: list[str] = []

        def close() -> None:
            try:
                warnings.append(self._rescue(node))
            except OSError as error:
                losses.append(str(error))
            self._is_cancelled = True
            warnings.append(self._close())

        self._is_cancelled = self._is_cancelled or not self._unsaved
        closing = threading.Thread(target=close)
        closing.start()
        while closing.is_alive():
            yield 0.01
        for text in filter(None, warnings):
            warn(text)
        for text in losses:
            fail("unsaved-files", text, "add a --mount for it, use /tmp for scratch files")
        deadline = time.monotonic() + HELPER_PATIENCE
        while processes.descendants() and time.monotonic() < deadline:
            yield 0.02
        yield from processes.kill_descendants([])

    def _rescue(self, node: int) -> str | None:
        """Copy the job's files out of the container, and say where to. Raises OSError."""
        paths = list(self._unsaved.find()) if self._unsaved and self.pid else []
        if not (self._unsaved and paths):
            return None
        what = paths[0] + (f" and {len(paths) - 1} more" if paths[1:] else "")
        text = f"the job wrote {what} in its container, and not in a mounted folder"
        attempt = self._folder.name.split(".")[1]
        folder = f"{self._start}/rescued/{self._folder.job}-node{node}-attempt{attempt}"
        try:
            self._unsaved.rescue(paths, folder)
        except OSError as error:
            raise OSError(
                f"{text}. It is lost, since {folder} cannot take it: {error.strerror}"
            ) from None
        return f"{text}. It is kept under {folder}; add a --mount for it"

    def _look(self, is_provisional: bool) -> JobFacts:
        request, image = self._request, self._image
        entry = request.argv[0] if request.kind == "program" else "bash"
        facts: JobFacts = {
            "python": request.python,
            "torch_version": None,
            "python_version": "",
            "uses_python": False,
            "vendor": None,
            "devices": 0,
            "launcher": [entry],
            "mentioned": [],
            "checksums": {},
            "preset_interfaces": {},
            "lacking": {},
            "objections": [],
            "container": None,
        }
        is_known = not image.is_missing and not (is_provisional and request.setup)
        seen = None
        if not image.is_missing:
            self._open()
            if self._setting.gpus and image.runtime.hides_gpus:
                seen = self._call(ListGpus())["gpus"]
        if is_known:
            facts = self._settle()
        if is_provisional or self._wanted["only_looks"]:
            self._close()  # the job may wait long for its GPUs
        facts["container"] = self._describe(is_known, is_provisional, seen)
        self._facts = facts
        return facts

    def _settle(self) -> JobFacts:
        try:
            reply = self._call(SurveyInside(survey=vars(self._request), workdir=self._start))
        except Refused as refusal:
            if refusal.about == "missing command":
                refusal.message += " in the container"
                name = self._request.argv[0]
                if os.path.exists(path := os.path.join(self._start, os.path.expanduser(name))):
                    refusal.hint = f"add --mount {os.path.dirname(os.path.realpath(path))}"
                elif programs.which(name, self._login_env, self._start):
                    refusal.hint = "use an image that has it; --image none runs on the node itself"
            raise
        self.env, self.workdir = reply["env"], reply["workdir"]
        facts: JobFacts = reply["facts"]
        facts["objections"] += self._unmounted()
        return facts

    def _unmounted(self) -> list[Objection]:
        """Find paths that are not mounted. A job may save there, succeed, and lose it all."""
        words = self._request.argv
        if self._request.kind == "text":
            words = mounts.literal_words(words[0]) + words[1:]
        paths = mounts.left_outside(words[1:], self._start, self._binds)
        inside = self._call(FindInodes(paths=[*paths, *paths.values()]))["inodes"]
        lost = [
            path
            for path, there in paths.items()
            if path not in inside and inside.get(there) != os.stat(there).st_ino
        ]
        if not lost or self._wanted["lacks_copy"] or self._wanted["is_early"]:
            return []
        sources = dict.fromkeys(os.path.realpath(paths[path]) for path in lost[:3])
        text = (
            f"the command names {', '.join(lost[:3])}, which the container does not share with the"
            " node: nothing can be read there, and what is written there is lost"
        )
        return [("unmounted", text, "add " + " ".join(f"--mount {source}" for source in sources))]

    def _numbers(self, seen: dict[str, int] | None) -> dict[str, str]:
        """`seen` is nvidia-smi's list in the container, which with --privileged has all GPUs."""
        gpus = sorted(self._setting.gpus)
        if not self._image.runtime.hides_gpus:
            return {}
        if seen is None:
            return {str(index): str(number) for number, (index, _) in enumerate(gpus)}
        if missing := [str(index) for index, uuid in gpus if uuid not in seen]:
            hint = "set up NVIDIA's Container Toolkit again for this runtime on that node"
            raise Refused(f"the container was not given GPU {','.join(missing)}", hint)
        numbers = {str(index): str(seen[uuid]) for index, uuid in gpus}
        is_like_node = len(seen) > len(gpus) and list(numbers) == list(numbers.values())
        return {} if is_like_node else numbers

    def _describe(
        self, is_surveyed: bool, is_provisional: bool, seen: dict[str, int] | None
    ) -> ContainerFacts:
        image, setting = self._image, self._setting
        if self._wanted["lacks_copy"]:
            binds = [*setting.binds, Bind(UNKNOWN_COPY, UNKNOWN_COPY)]
            setting = setting._replace(folder=UNKNOWN_COPY, binds=binds)
        return {
            "runtime": image.runtime.name,
            "kind": image.kind,
            "identity": image.identity,
            "command": self._command(setting),
            "is_missing": image.is_missing,
            "is_surveyed": is_surveyed,
            "is_provisional": is_provisional,
            "numbers": self._numbers(seen),
        }

    def _name(self) -> str:
        return f"sshlaunch-{self._folder.name}.{self._starts}"

    def _command(self, setting: runtimes.Setting) -> list[str]:
        image = self._image
        words = runtimes.run_words(image.runtime, setting, self._name())
        # The last argument is our pid, so that other agents can tell whose processes these are.
        init = [*self._init_words, f"{self._files}/init.py", str(os.getpid())]
        return [image.program, *words, image.name, *init]

    def _open(self) -> None:
        mounts.make_mount_points(self._setting.binds)
        while True:
            image, runtime = self._image, self._image.runtime
            self._close()
            self._starts += 1
            self._instance = instance = Instance(
                self._files, self._folder.container, self._login_env
            )
            self._refuse_if_cancelled()
            remove = runtimes.fill(runtime.remove, name=self._name())
            try:
                instance.start(self._command(self._setting), remove and [image.program, *remove])
                break
            except StartFailure as failure:
                if self._avoid_private_folders(str(failure)):
                    continue
                other = runtimes.fall_back(runtime, str(failure))
                if other is None:
                    what = f"{runtime.name} cannot start {self._wanted['image']}:"
                    hint = f"see whether {runtime.name} can run that image there by hand"
                    if self._setting.arguments:
                        hint += ", and try without --runtime-arg"
                    raise images.complaint(what, str(failure), hint) from None
                self._image = image._replace(runtime=other)
        preload = {"LD_PRELOAD": image.preload} if image.preload else {}
        instance.greet({**self._nodes_settings(), **self._identity, **preload})
        self.pid = instance.pid

    def _avoid_private_folders(self, complaint: str) -> bool:
        """Change the mounts if an engine could not reach them. Return whether to try again."""
        setting = self._setting
        is_engine = self._image.runtime.name == runtimes.DOCKER.name and not setting.is_rootless
        if not (is_engine and "permission denied" in complaint.lower()):
            return False
        binds = mounts.from_private_folders(setting.binds, locations.private_root())
        self._setting = setting._replace(binds=binds, folder="/")  # init enters the job's folder
        return binds != setting.binds

    def _nodes_settings(self) -> dict[str, str]:
        """Read the site's file, the user's file, then the environment. As in NCCL, later wins."""
        own_file = self._login_env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
        found = {**read_settings("/etc/nccl.conf"), **read_settings(own_file), **self._login_env}
        return {name: value for name, value in found.items() if name.startswith(NODES_SETTINGS)}

    def _close(self) -> str | None:
        return self._instance.close() if self._instance else None

    def _call(self, request: Request[R], patience: float | None = None) -> R:
        assert self._instance
        return self._instance.call(request, patience)

    def _note_progress(self, text: str) -> None:
        self._refuse_if_cancelled()
        self._on_pull(text)

    def _refuse_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise Refused("the launcher cancelled the launch", temporary=True)


def _user() -> dict[str, str]:
    """Return USER and LOGNAME, which torch reads when the image has no account for the user."""
    try:
        name = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        name = os.environ.get("USER") or str(os.getuid())
    return {"USER": name, "LOGNAME": name}


def _own_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []


def _is_device(path: str) -> bool:
    return stat.S_ISCHR(os.lstat(path).st_mode)
