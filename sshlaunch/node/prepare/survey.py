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
    PathNeeds,
    Survey,
    SurveyFacts,
)
from .. import programs, rejections, workdir
from ..folder.place import folder_around
from ..paths import AttemptFolder
from ..settings import logind_hazards, read_settings
from . import accelerators
from .interfaces import list_interfaces
from .review import read_scripts, review, uses_our_python
from .setuptimes import SetupTimes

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


INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
WSL_TOOLS = "/usr/lib/wsl/lib"  # WSL keeps nvidia-smi here, outside an ssh session's PATH


class Workspace:
    """The job's folder and environment. The values of its variables never leave the node."""

    def __init__(
        self, folder: AttemptFolder | None = None, env: dict[str, str] | None = None
    ) -> None:
        """`env` is given only inside a container, where the container's init has a Workplace."""
        self.start = self.workdir = ""  # before and after --setup, which may change the folder
        self.env = env or _login_environment()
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
            return not all(is_no_loss(name) for name, _ in self.use.record.outputs())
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
        variables, lacking = self._usable(request.forwarded, request.paths)
        variables.update({**request.if_launcher_machine, **request.explicit})
        rejections.refuse_oversize(request.argv, {**self.env, **variables})
        self._set_up(request, variables)
        # With SHLVL=0, a `bash -c` under sshd would read .bashrc again and undo this environment.
        self.env.update(PWD=self.workdir, SHLVL="1")
        self.site_path = self.env.get("PATH", os.defpath)
        if request.environment:
            self._use_environment(request.environment, request)
        python, torch, dead_link = self._settle_python(request)
        if python and editable.VARIABLE in self.env and not request.has_hook:
            paths = [self.env.get("PYTHONPATH"), *editable.python_path(python, self.env)]
            self.env.update({"PYTHONPATH": ":".join(filter(None, paths))} if paths[1:] else {})
        kind, argv = request.kind, request.argv
        try:
            launcher = self._find_command(kind, argv[0])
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
            "preset_interfaces": self._preset_interfaces(),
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
        for word in _script_names(request.kind, request.argv):
            is_here = os.path.isfile(os.path.join(self.workdir, word))
            if is_here and not os.path.exists(os.path.join(folder, word)):
                return  # the setup's cd was only for the setup itself
        self.workdir = folder

    def _usable(
        self, forwarded: dict[str, str], paths: dict[str, list[PathNeeds]]
    ) -> tuple[dict[str, str], dict[str, list[int]]]:
        """Drop the entries of forwarded path variables that do not exist on this node."""
        usable = dict(forwarded)
        lacking: dict[str, list[int]] = {}
        for name, entries in paths.items():
            kept = []
            for position, entry in enumerate(entries):
                moved = entry["inside"] is not None and os.path.join(self.workdir, entry["inside"])
                if moved and os.path.exists(moved):
                    kept.append(os.path.normpath(moved))
                elif entry["needs"] is None or os.path.exists(entry["needs"]):
                    kept.append(entry["path"])
                else:
                    lacking.setdefault(name, []).append(position)
            usable[name] = os.pathsep.join(kept)
            if not kept:
                del usable[name]
        return usable, lacking

    def _use_environment(self, name: str, request: Survey) -> None:
        from ..folder.environments import Environments

        request.python = Environments.of(request.environments_root).use(name, request.python)
        top = self.root if self.use and self.use.record else self.start
        own = (os.path.normpath(f"{top}/{one}") for one in request.import_paths)
        if path := ":".join(filter(None, [self.env.get("PYTHONPATH"), *own])):
            self.env["PYTHONPATH"] = path
        self.env["VIRTUAL_ENV"] = os.path.dirname(os.path.dirname(request.python))

    def _settle_python(self, request: Survey) -> tuple[str | None, str | None, str | None]:
        """Return the Python, its torch's folder, and why a better Python could not be used."""
        named = request.python or (self.shell and self.shell.chosen_python())
        candidates = [named] if named else [*request.pythons, *programs.FALLBACK_PYTHONS]
        candidates = [os.path.expanduser(one) for one in candidates]
        python, torch = programs.choose_python(candidates, self.env, self.workdir)
        if self.shell and not request.python:
            active = [f"{prefix}/bin/python" for prefix in programs.active_prefixes(self.env)]
            candidates = [*active[:1], *candidates]
        dead = programs.dead_link(candidates, python)
        why = dead and f"{dead} is a dead link to {os.path.realpath(dead)}"
        if named and not python:
            text = why or f"there is no Python at {named}"
            hint = "give --python the path of a python program on the node"
            if os.path.isfile(inside := os.path.join(self.workdir, candidates[0], "bin/python")):
                text, hint = f"{named} is a folder, not a Python", f"use --python {inside}"
            raise Refused(text, hint, about="python")
        if python:
            self.env["PATH"] = os.path.dirname(python) + ":" + self.env.get("PATH", os.defpath)
        return python, torch, why if python else None

    def _find_command(self, kind: str, entry: str) -> list[str]:
        """Return the argv that starts a once-per-node command."""
        launcher = []
        if kind in ("script", "bash"):
            path = programs.find_entry(entry, self.workdir)
            if not os.access(path, os.R_OK):
                raise Refused(f"you have no permission to read {path}", f"run chmod +r {entry}")
            head = project.read_start(path, 4) or b""
            rejections.refuse_encoding(entry, head, is_python=kind == "script")
        if kind == "program":
            launcher = programs.find_program(entry, self.env, self.workdir)
        elif kind == "bash":
            launcher = programs.find_interpreter(entry, path, self.env, self.workdir)
        if kind in ("bash", "text") and not launcher:
            has_bash = programs.which("bash", self.env, self.workdir)
            shell = "sh" if self._is_in_container and not has_bash else "bash"
            launcher = programs.find_program(shell, self.env, self.workdir)
        return launcher

    def _preset_interfaces(self) -> dict[str, str]:
        """Use NCCL's order of priority: the environment, the user's file, the site's file."""
        preset = {}
        own_file = self.env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
        for path in ("/etc/nccl.conf", own_file):
            preset.update(read_settings(path))
        from_files = preset.get("NCCL_SOCKET_IFNAME")
        preset = {"NCCL_SOCKET_IFNAME": from_files} if from_files else {}
        preset.update({name: self.env[name] for name in INTERFACE_VARIABLES if self.env.get(name)})
        return preset


def _login_environment() -> dict[str, str]:
    """Return the environment from sshd and the shell. `os.environ` may have an extra LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    return dict(pair.split("=", 1) for pair in pairs if "=" in pair[1:])


def _script_names(kind: str, argv: list[str]) -> list[str]:
    """The files that the command may run."""
    if kind == "module":
        return [argv[0].replace(".", "/") + ending for ending in (".py", "/__main__.py")]
    words = argv[0].replace(";", " ").split() if kind == "text" else argv
    return [one for one in words if one.endswith((".py", ".sh", ".bash")) or one.startswith("./")]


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
