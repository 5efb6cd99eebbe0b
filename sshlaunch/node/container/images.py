"""Finds a runtime that works for this user and this image, and pulls the image if it is missing."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import re
import signal
import subprocess
import time
from typing import Callable, NamedTuple, Sequence

from ...files import disk
from ...wire.errors import Refused
from .. import processes, programs
from .mounts import UNKNOWN_COPY, file_name
from .runtimes import APPTAINER, DOCKER, PODMAN, RUNTIMES, Runtime, fill

PATIENCE = 60.0  # how long a query to the runtime may take
PAUSE = 0.2
MISSING = r"(?i)no such image|image not known|failed to find image"
APPTAINERS_OWN = r"(?!docker://)\w+://|(docker|oci)-(archive|daemon):|oci:"
NO_RUNTIME_HINT = (
    "install Docker, Podman or Apptainer there, and put it on the PATH of ssh sessions"
)
# Known errors of the runtimes, each with a hint.
HINTS = (
    (
        r"(?i)permission denied.*(docker\.sock|daemon socket|docker API)",
        "ask to be added to the group `docker` there, or use Podman or Apptainer",
    ),
    (
        r"(?i)cannot connect to the docker|failed to connect to the docker",
        "start Docker's engine there, or use Podman or Apptainer",
    ),
    (r"(?i)no space left|quota exceeded", "make room where the runtime keeps its images"),
    (
        r"could not select device driver|CDI|nvidia-container",
        "set up NVIDIA's Container Toolkit for this runtime there, or use --gpu none",
    ),
)

Progress = Callable[[str], None]  # raises Refused once the launch has been cancelled


class Image(NamedTuple):
    runtime: Runtime
    program: str
    name: str  # in the form that the runtime expects
    is_missing: bool = False
    source: str = ""  # where to pull it from
    # Two images of the same kind are equal if their identities are equal. Both may be empty.
    kind: str = ""
    identity: str = ""
    preload: str = ""  # the image's LD_PRELOAD, which must not apply to init


def find_image(
    name: str, wanted: str | None, env: dict[str, str], workdir: str | None, is_early: bool
) -> Image:
    """Prefer a runtime that has the image already. A dry run of --sync has no `workdir`."""
    is_file = name.startswith(("/", ".", "~")) or (name.endswith(".sif") and ":" not in name)
    able = [APPTAINER] if is_file or re.match(APPTAINERS_OWN, name) else list(RUNTIMES)
    chosen = [runtime for runtime in able if wanted in (None, runtime.name)]
    if not chosen:
        raise Refused(f"{wanted} cannot run {name}: only Apptainer can", "use --runtime apptainer")
    if is_file:
        name = os.path.normpath(os.path.join(workdir or UNKNOWN_COPY, os.path.expanduser(name)))
        if not (is_early or os.path.exists(name) or name.startswith(UNKNOWN_COPY)):
            hint = "copy it there with `sshlaunch push`, or give its path as the node sees it"
            raise Refused(f"the image {name} does not exist", hint)
    found, refusals = [], []
    for runtime in chosen:
        program = programs.which(runtime.name, env, "/")
        try:
            if program:
                found.append(_look_up(runtime, program, name, env))
                if not found[-1].is_missing:
                    return found[-1]
        except Refused as refusal:
            refusals.append(refusal)
    if found:
        return found[0]
    if refusals:
        raise Refused("\n  ".join(one.message for one in refusals), refusals[0].hint)
    if len(chosen) == 1:
        hint = f"install it there, in a folder on the PATH of ssh sessions: {env.get('PATH')}"
        raise Refused(f"the image needs {chosen[0].name}, which was not found", hint)
    raise Refused("found no container runtime: no docker, podman or apptainer", NO_RUNTIME_HINT)


def pull(image: Image, env: dict[str, str], log: str, progress: Progress) -> Image:
    runtime = image.runtime
    if runtime.inspect:
        _run_pull(image, "", env, log, progress)
    else:
        _pull_file(image, env, log, progress)
    pulled = _look_up(runtime, image.program, image.name if runtime.inspect else image.source, env)
    if pulled.is_missing:
        raise Refused(
            f"{runtime.name} pulled {image.source}, but cannot find it afterwards",
            "run the job again; something may have removed the image",
        )
    return pulled


def is_rootless(image: Image, env: dict[str, str]) -> bool:
    if os.getuid() == 0 or image.runtime.name != DOCKER.name:
        return os.getuid() != 0
    return bool(re.search(r"(?m)^\s*rootless$", ask([image.program, "info"], env)[1]))


def with_registry(name: str) -> str:
    """Add docker.io to a short name, as Docker does. Podman would ask, but has no terminal."""
    first, slash, _ = name.partition("/")
    if slash and (first == "localhost" or re.search("[.:]", first)):
        return name
    return f"docker.io/{name}" if slash else f"docker.io/library/{name}"


def ask(argv: Sequence[str], env: dict[str, str]) -> tuple[int, str, str]:
    """Run a command that should be quick, and return its status, stdout and stderr."""
    name, pipe = os.path.basename(argv[0]), subprocess.PIPE
    process = start(argv, env, pipe, pipe)
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        processes.send(-process.pid, signal.SIGKILL)
        hint = f"see whether `{name} info` hangs there"
        raise Refused(f"{name} did not answer within {PATIENCE:g}s", hint, temporary=True) from None
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")


def start(
    argv: Sequence[str], env: dict[str, str], stdout: int, stderr: int
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            argv,
            env=env,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    except OSError as error:
        raise Refused(f"cannot run {argv[0]}: {error.strerror}") from None


def start_logged(argv: Sequence[str], env: dict[str, str], log: str) -> subprocess.Popen[bytes]:
    with open(log, "wb") as file:
        return start(argv, env, file.fileno(), file.fileno())


def read_log(log: str) -> str:
    with contextlib.suppress(OSError), open(log, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - (1 << 16)))
        return file.read().decode(errors="replace")
    return ""


def complaint(what: str, said: str, hint: str) -> Refused:
    """Build a Refused with the runtime's last lines. `hint` is used if no known error matches."""
    last = _lines(re.split(r"(?m)^(?:Options for|Usage:)", said)[0])[-3:]
    known = (one for pattern, one in HINTS if any(re.search(pattern, line) for line in last))
    return Refused("\n  ".join([what, *last]), next(known, hint))


def describe_progress(said: str) -> str:
    layers = len(re.findall(r": (?:Pulling fs layer|Already exists)", said))
    if layers:
        return f"{len(re.findall(': (?:Pull complete|Already exists)', said))} of {layers} layers"
    return re.sub(r"^INFO: |(?<=[0-9a-f]{12})[0-9a-f]{52}", "", "".join(_lines(said)[-1:]))


def _lines(said: str) -> list[str]:
    """Return a runtime's output as lines that are safe for a terminal, without useless lines."""
    plain = re.sub(r"\x1b\[[\d;]*[A-Za-z]", "", said)
    lines = (
        " ".join("".join(c if c.isprintable() else " " for c in line).split())
        for line in plain.splitlines()
    )
    return [line[:600] for line in lines if line and not re.match(r"(See|Run) '\w+ .*--help", line)]


def _look_up(runtime: Runtime, program: str, name: str, env: dict[str, str]) -> Image:
    if not runtime.inspect:
        return _look_for_file(program, name, env)
    if program.startswith("/snap/") or re.search("^/snap/|/snap$", os.path.realpath(program)):
        raise Refused(
            f"{program} is Docker from a snap, which sees neither the node's /usr nor its /tmp",
            "install Docker from its own or the system's packages, or use Podman or Apptainer",
        )
    name = re.sub("^docker://", "", name)
    status, output, errors = ask([program, *fill(runtime.inspect, image=name)], env)
    if status and re.search(MISSING, errors):
        return Image(runtime, program, name, is_missing=True, source=with_registry(name))
    try:
        (details,) = json.loads(output)
        variables = (details.get("Config") or {}).get("Env") or []
        content = [details["RootFS"].get("Layers"), sorted(variables)]
    except (ValueError, LookupError, TypeError, AttributeError):
        hint = f"see whether `{runtime.name} image inspect {name}` works there"
        raise complaint(f"{runtime.name} cannot be used:", errors or output, hint) from None
    return Image(
        PODMAN if "ManifestType" in details else runtime,  # `docker` may really be Podman
        program,
        name,
        # The image's id cannot be used, because it depends on how the engine stores the image.
        kind=f"layers for {details.get('Architecture')}",
        identity=hashlib.sha256(json.dumps(content).encode()).hexdigest(),
        preload=dict(one.partition("=")[::2] for one in variables).get("LD_PRELOAD", ""),
    )


def _look_for_file(program: str, name: str, env: dict[str, str]) -> Image:
    path, source = name, ""
    if not name.startswith("/"):
        plain = re.sub("^docker://", "", name)
        source = name if re.match(APPTAINERS_OWN, name) else f"docker://{with_registry(plain)}"
        path = f"{_apptainers_folder(env)}/sshlaunch/{file_name(source)}.sif"
    image = Image(APPTAINER, program, path, not os.path.exists(path), source)
    if not os.path.isfile(path):
        return image
    if source.startswith("docker://"):  # each node has built its own file from the same layers
        identity, _, kind = read_log(f"{path}.origin").partition(" ")
        return image._replace(kind=f"pull {kind}", identity=identity)
    try:
        return image._replace(kind="file", identity=_build_of(path))
    except OSError as error:
        raise Refused(f"the image {path} cannot be read: {error.strerror}") from None


def _build_of(sif: str) -> str:
    with open(sif, "rb") as file:  # its header has the UUID of the build
        return hashlib.sha256(file.read(128)).hexdigest()


def _note_origin(image: Image, draft: str, env: dict[str, str]) -> None:
    """Record what the file was built from, which only its copy in Apptainer's cache shows.

    The name of that copy is derived from the registry's digest, in a way that depends on
    Apptainer's version.
    """
    cache = glob.escape(f"{_apptainers_folder(env)}/cache/oci-tmp")
    version = f"{ask([image.program, '--version'], env)[1].strip()} {os.uname().machine}"
    origin, build = "", _build_of(draft)
    for other in glob.glob(f"{cache}/{'[0-9a-f]' * 64}"):
        with contextlib.suppress(OSError):
            if _build_of(other) == build:
                origin = f"{os.path.basename(other)} {version}"
    disk.write_atomically(f"{image.name}.origin", origin.encode())


def _apptainers_folder(env: dict[str, str]) -> str:
    return env.get("APPTAINER_CACHEDIR") or os.path.expanduser("~/.apptainer")


def _pull_file(image: Image, env: dict[str, str], log: str, progress: Progress) -> None:
    """Pull under a lock, then rename: nodes that share a home pull once, and see a whole file."""
    draft = f"{image.name}.{os.urandom(4).hex()}.new"
    try:
        os.makedirs(os.path.dirname(image.name), exist_ok=True)
        with open(f"{image.name}.lock", "ab") as lock:
            while _is_taken(lock.fileno()):
                progress("waiting for another pull into the same folder")
                time.sleep(PAUSE)
            if not os.path.exists(image.name):
                _run_pull(image, draft, env, log, progress)
                _note_origin(image, draft, env)
                os.replace(draft, image.name)
    except OSError as error:
        hint = "set APPTAINER_CACHEDIR there to a folder that has room"
        raise Refused(f"cannot store {image.name}: {error.strerror}", hint) from None
    finally:
        disk.remove_tree(draft)


def _is_taken(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # on a file system without locks, each node pulls
        return isinstance(error, BlockingIOError)
    return False


def _run_pull(image: Image, file: str, env: dict[str, str], log: str, progress: Progress) -> None:
    name = image.runtime.name
    progress("")
    words = fill(image.runtime.pull, image=image.source, file=file)
    process = start_logged([image.program, *words], env, log)
    while process.poll() is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PAUSE)
        progress(describe_progress(read_log(log)))
    if process.returncode:
        login = "apptainer registry login" if image.runtime is APPTAINER else f"{name} login"
        hint = (
            "check the name, and that the node can reach the registry;"
            f" a private image needs `{login}` there"
        )
        raise complaint(f"{name} cannot pull {image.source}:", read_log(log), hint)
