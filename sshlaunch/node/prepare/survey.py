"""Decides the job's folder, environment and Python on this node, and reports the facts."""

from __future__ import annotations

import contextlib
import os
import socket

from ...files import editable, project
from ...files.proc import machine_id
from ...wire.errors import Refused, ignored_hint
from ...wire.prepare import (
    CodeRequest,
    ContainerRequest,
    EnterContainer,
    JobFacts,
    Survey,
    SurveyFacts,
)
from .. import programs, rejections, workdir
from ..folder.place import folder_around
from ..paths import AttemptFolder
from ..settings import logind_hazards
from . import accelerators
from .command import find_command, find_python, script_names
from .interfaces import list_interfaces
from .review import read_scripts, review, uses_our_python
from .setuptimes import SetupTimes
from .variables import login_environment, preset_interfaces, usable_here

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Protocol

    from ...wire.status import Objection
    from ..container.container import Container
    from ..folder.use import FolderUse
    from .setup import Shell

    class SharedRoot(Protocol):
        def has(self, path: str) -> bool: ...
        def top_paths(self) -> list[str]: ...
        def note_end(self) -> None: ...


WSL_TOOLS = "/usr/lib/wsl/lib"  # WSL keeps nvidia-smi here, outside an ssh session's PATH


class Workspace:
    """The job's folder and environment. The values of its variables never leave the node."""

    def __init__(
        self, folder: AttemptFolder | None = None, env: dict[str, str] | None = None
    ) -> None:
        """`env` is given only inside a container, where its init has a Workspace of its own."""
        self.start = self.workdir = ""  # before and after --setup, which may change the folder
        self.env = env or login_environment()
        self.container: Container | None = None  # if set, `env` is only for the node's own tools
        self.on_pull: Callable[[str | None], object] = lambda text: None
        self.site_path = self.env.get("PATH", os.defpath)  # without the job's Python in front
        self.shell: Shell | None = None  # as --setup left it
        self.use: FolderUse | None = None  # of a job folder
        self.may_restart = False
        self.setups = SetupTimes()
        self.exchanged = 0  # when the last output of another node had arrived
        self.shared: dict[str, SharedRoot] = {}  # what the nodes exchange
        self._is_restart = False
        self._folder = folder
        self._login_env = env or {}
        self._links: list[str] = []
        self._is_in_container = env is not None

    @property
    def root(self) -> str:
        """The folder that holds all that the job has: the job folder, or else its workdir."""
        return self.use.record.folder.path if self.use and self.use.record else self.workdir

    def folder_use(self) -> FolderUse:
        from ..folder.use import FolderUse

        self.use = self.use or FolderUse()
        return self.use

    def has_unshared(self) -> bool:
        """Whether jobs have left outputs in the folder, other than logs, that are not exchanged."""
        from ...files.tree import find_written, is_log
        from ..folder.orders import OrderFile

        def is_no_loss(name: str) -> bool:
            path, roots = os.path.join(self.root, name), self.shared.values()
            return is_log(name) or any(root.has(path) for root in roots)

        if self.use and self.use.record:
            outputs = self.use.record.outputs(with_environments=False)
            return not all(is_no_loss(name) for name, _ in outputs)
        spans = OrderFile.of_workdir(self.start).spans
        return find_written(self.root, spans, is_no_loss) is not None if spans else self._is_restart

    def find_tool(self, name: str) -> str | None:
        return programs.which(name, {"PATH": f"{self.site_path}:{WSL_TOOLS}"}, self.workdir)

    def find_ignored(self, texts: list[str]) -> dict[str, str]:
        """Map each word in `texts` that names a file left out by --sync to that file's path."""
        if not (self.use and self.use.record):
            return {}
        from .ignored import find_ignored

        return find_ignored(self.use.record.code["ignored"], self.root, self.workdir, texts)

    def survey(
        self, request: Survey, probe_port: int, nonce: str, held_port: int | None = None
    ) -> SurveyFacts:
        self._enter_job_folder(request)
        try:
            self.start = self.workdir = start = workdir.find_workdir(
                request.workdirs, request.to_make
            )
        except Refused as refusal:
            if request.container and refusal.about == "missing folder":
                refusal.hint = f"{refusal.hint}; for a folder of the image, use --setup 'cd DIR'"
            raise
        self._login_env = self._login_env or self.env
        machine, taken_ports = machine_id(), _taken(request.ports)  # the setup may take one too
        if machine != request.launcher_machine:
            request.if_launcher_machine = {}
        try:
            wanted, self._is_restart = request.container, request.is_restart
            is_noted = request.setup and request.notes_setup
            with self.setups.noting(start) if is_noted else contextlib.nullcontext():
                job = self._settle_in_container(request, wanted) if wanted else self.settle(request)
        except Refused as refusal:
            if refusal.about == "setup":
                for name in self.find_ignored([refusal.message]).values():
                    refusal.hint = ignored_hint(name)
            raise
        self._links = request.links
        job["objections"] = [*job["objections"], *self._dead_links(self._links)]
        return {
            **job,
            "taken_ports": taken_ports,
            "has_made_folder": workdir.has_made_any(),
            "workdir": start,  # a restart begins here again, and runs the setup's cd again
            "ssh_port": self._login_env.get("SSH_CONNECTION", "").rpartition(" ")[2],
            "has_nvidia_smi": self.find_tool("nvidia-smi") is not None,
            "probe_port": probe_port,
            "held_port": held_port,
            "nonce": nonce,
            "machine": machine,
            "interfaces": list_interfaces(),
            "master_addresses": _resolve(request.master_addr, "master_addr"),
            "own_addresses": _resolve(request.addr, "addr"),
            "logind": logind_hazards() if request.logind else [],
        }

    def settle(self, request: Survey) -> JobFacts:
        """Starting in `workdir`, run the setup, and find the Python and the command."""
        start = self.workdir
        self.env, self.shell = dict(self._login_env), None  # a survey may be repeated
        variables, lacking = usable_here(request.forwarded, request.paths, start)
        variables.update({**request.if_launcher_machine, **request.explicit})
        rejections.refuse_oversize(request.argv, {**self.env, **variables})
        self._set_up(request, variables)
        # With SHLVL=0, a `bash -c` under sshd would read .bashrc again and undo this environment.
        self.env.update(PWD=self.workdir, SHLVL="1")
        self.site_path = self.env.get("PATH", os.defpath)
        if request.environment:
            self._use_environment(request.environment, request)
        python, torch, dead_link = find_python(request, self.shell, self.env, self.workdir)
        if python:
            self.env["PATH"] = os.path.dirname(python) + ":" + self.site_path
        if python and editable.VARIABLE in self.env and not request.has_hook:
            paths = [self.env.get("PYTHONPATH"), *editable.python_path(python, self.env)]
            self.env.update({"PYTHONPATH": ":".join(filter(None, paths))} if paths[1:] else {})
        kind, argv = request.kind, request.argv
        try:
            launcher = find_command(
                kind, argv[0], self.env, self.workdir, is_in_container=self._is_in_container
            )
        except Refused:
            if not request.lenient:  # a dry run skips the steps that provide the command
                raise
            launcher = [argv[0] if kind == "program" else "bash"]
        scripts = read_scripts(kind, argv, self.workdir)
        commands = [words for _, words in scripts.commands]
        used = project.used_files(scripts.contents, commands, self.workdir, start)
        code = b"\n".join([*map(os.fsencode, argv), *scripts.contents.values(), *used.values()])
        objections = list(review(request, scripts, code, self.env, self.workdir, self.shell))
        uses_python = uses_our_python(scripts, self.env, self.workdir)
        if dead_link and uses_python:
            fix = "install that Python there, name the one to use with --python"
            objections.append(("other-python", f"{dead_link}, so the job would use {python}", fix))
        checksums = _checksums(request.code, list(used), start)
        entries = {"script": argv[:1], "bash": argv[:1], "function": argv[1:]}.get(kind, [])
        for word in () if request.lenient else entries:
            entry = os.path.normpath(os.path.join(self.workdir, word))
            name = os.path.relpath(entry, start)
            checksums[entry if name.startswith("../") else name] = project.checksum(entry)
        vendor, devices = torch and accelerators.vendor_of(torch), 0
        if python and vendor and request.counts_devices and not request.skips_setup:
            devices = accelerators.count_devices(vendor, python, self.env, self.workdir)
        return {
            "objections": objections,
            "python": python,
            "python_version": programs.python_version(python, torch) if python else "",
            "torch_version": torch and programs.torch_version(torch),
            "uses_python": uses_python,
            "vendor": vendor,
            "devices": devices,
            "lacking": lacking,
            "launcher": launcher,
            "checksums": checksums,
            "mentioned": sorted(project.words_in(code, set(request.unsent) - set(self.env))),
            "preset_interfaces": preset_interfaces(self.env),
            "container": None,
        }

    def enter_container(self, request: EnterContainer) -> JobFacts:
        if self.container is None:
            raise Refused("the job has no container")
        facts = self.container.enter(request.gpus)
        facts["objections"] += self._dead_links(self._links)
        return facts

    def _settle_in_container(self, request: Survey, wanted: ContainerRequest) -> JobFacts:
        from ..container.container import Container

        assert self._folder
        given = {**request.if_launcher_machine, **request.explicit}
        # CUDA_VISIBLE_DEVICES limits which of the node's GPUs may be leased.
        self.env = {**self._login_env, **{k: v for k, v in given.items() if k.startswith("CUDA_")}}
        self.container = self.container or Container(self._folder, self._login_env, self.on_pull)
        has_gpus = self.find_tool("nvidia-smi") is not None
        return self.container.survey(request, wanted, self.workdir, self.root, has_gpus)

    def _enter_job_folder(self, request: Survey) -> None:
        """A workdir may be in a job folder also without --sync: for a restart, or with --in."""
        folder = folder_around(workdir.absolute(request.workdirs[0]))
        if folder is None or not os.path.isdir(folder.path):
            return
        use, self.may_restart = self.folder_use(), request.may_restart
        use.enter(folder, request.job, is_restart=request.is_restart)
        assert use.record
        # A repository around the job folder, such as a home's, is not the project's.
        own = {"GIT_CEILING_DIRECTORIES": os.path.realpath(folder.root)}
        if origins := [os.path.expanduser(one) for one in use.record.code["origins"]]:
            own[editable.VARIABLE] = "\n".join([folder.path, *origins])
        request.explicit = {**own, **request.explicit}

    def _dead_links(self, names: list[str]) -> list[Objection]:
        """Find broken symbolic links. Call this after the setup, which may create targets."""
        paths = {name: f"{self.root}/{name}" for name in names}
        dead = [
            f"{name} -> {os.readlink(path)}"
            for name, path in paths.items()
            if os.path.islink(path) and not os.path.exists(path)
        ]
        listed = ", ".join(dead[:5]) + (f" and {len(dead) - 5} more" if dead[5:] else "")
        text = f"--sync does not follow links, and {listed} would lead nowhere there"
        fix = "make the target there too, name the link in .sshlaunchignore"
        return [("dead-link", text, fix)] if dead else []

    def _set_up(self, request: Survey, variables: dict[str, str]) -> None:
        """Set the environment and the folder."""
        # NVIDIA's images turn on their compatibility driver in BASH_ENV, which only a bash reads.
        needs_bash = self._is_in_container and self.env.get("BASH_ENV")
        text = request.setup or (needs_bash and programs.which("bash", self.env, "/") and ":")
        if not text:
            self.env.update(variables)
            return
        from .setup import run_setup

        # Use no login shell in a container: a profile like Debian's would replace the image's PATH.
        is_login = not self._is_in_container
        try:
            self.shell = run_setup(text, self.env, variables, self.workdir, is_login)
        except Refused as refusal:
            refusal.about = "setup"
            raise
        self.env, folder = self.shell.env, self.shell.folder
        for word in script_names(request.kind, request.argv):
            is_here = os.path.isfile(os.path.join(self.workdir, word))
            if is_here and not os.path.exists(os.path.join(folder, word)):
                return  # the setup's cd was only for the setup itself
        self.workdir = folder

    def _use_environment(self, name: str, request: Survey) -> None:
        from ..folder.environments import Environments

        request.python = Environments.of(request.environments_root).use(name, request.python)
        top = self.root if self.use and self.use.record else self.start
        own = (os.path.normpath(f"{top}/{one}") for one in request.import_paths)
        if path := ":".join(filter(None, [self.env.get("PYTHONPATH"), *own])):
            self.env["PYTHONPATH"] = path
        self.env["VIRTUAL_ENV"] = os.path.dirname(os.path.dirname(request.python))


def _checksums(request: CodeRequest | None, used: list[str], folder: str) -> dict[str, int | None]:
    if request is None:
        return {}
    tracked = request["tracked"]
    if tracked is None:
        tracked = project.tracked_files(folder) or []
    elif tracked and project.stamp_of(folder, tracked) == request["stamp"]:
        tracked = []
    return {name: project.checksum(os.path.join(folder, name)) for name in (*used, *tracked)}


def _taken(ports: list[int]) -> list[int]:
    if not ports:
        return []
    from ...files.tcp import listening_on

    return [port for port in ports if listening_on(port)]


def _resolve(name: str | None, about: str) -> list[str]:
    if name is None:
        return []
    try:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        hint = "give the address instead of the name"
        raise Refused(f"cannot resolve {name}", hint, about=about) from None
    return [str(entry[4][0]) for entry in found]
