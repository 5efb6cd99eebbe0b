"""In a Python that the job has just started: asks the warm server for a fork to take its place."""

from __future__ import annotations

import os
import signal
import sys

from ...files import proc
from ...wire import local
from ...wire.errors import LaunchError
from ...wire.local import BlockingLink
from ...wire.warm import FindParent
from .. import forking
from .preview import Preview

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

TORCHRUNS = ("torchrun", "torch.distributed.run", "torch.distributed.launch")


def run_in_fork(folder: str, preload: list[str], path: list[str]) -> str | None:
    """Hand over to a fork. Return only if we must run the program, with any reason to report."""
    words = _read_own("cmdline")
    program = _program(words)
    if program is None or program["target"] in preload:
        return None
    first = _first_on_path(program)
    preview = _preview(program, first + path, preload)
    if not (preview.uses_torch or "LOCAL_RANK" in os.environ):
        return None
    for name, file in preview.early.items():
        return sets_too_early(name, file)
    # A fork writes one of these if the program has made a setting too late. The second is for a
    # failure, and holds also after an edit.
    kind = os.getcwd(), program["target"][:100], sorted(os.environ)
    digests = (int.from_bytes(ascii(one).encode(), "big") for one in ((kind, preview.size), kind))
    memos = [f"{folder}/cold.{digest % (2**61 - 1):x}" for digest in digests]
    for memo in filter(os.path.exists, memos):
        with open(memo, "rb") as note:
            return os.fsdecode(note.read())
    if proc.stat_of("self")[7] != "0" or "CUDA_INJECTION64_PATH" in os.environ:
        return "it runs on a terminal, or under a profiler"
    env = dict(word.split("=", 1) for word in _read_own("environ") if "=" in word[1:])
    facts: dict[str, Any] = {"python": sys.executable, "options": program["options"]}
    facts.update(folder=os.getcwd(), first=first, path=path, preload=preload, late=preview.late)
    request = {**facts, "env": env}
    if os.path.basename(program["target"]) in TORCHRUNS:
        _ask_as_its_workers_will(request)
    facts.update(program=program, argv=sys.argv, words=words, memos=memos, first_env=env)
    facts.update(name=_read_own("comm", "\n")[0])
    # A KeyboardInterrupt this early would be a fatal error of the interpreter.
    usual = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.SIG_DFL if callable(usual) else usual)
    try:
        _ask(folder, request, facts)
    except OSError:
        return "the warm process has ended, or does not answer"
    except LaunchError as refusal:
        return refusal.message
    finally:
        signal.signal(signal.SIGINT, usual)


def sets_too_early(name: str, who: str) -> str:
    return f"{who} sets {name} before an import that may read it; to stay warm, set it with -x"


def _ask(folder: str, needs: dict[str, Any], facts: dict[str, Any]) -> NoReturn:
    with BlockingLink(local.connect(f"{folder}/socket"), forking.PATIENCE) as link:
        found = link.call(FindParent(needs=needs))
        link.answerer = found["parent"]
        forking.be_replaced(link, {**facts, **found})


def _program(words: list[str]) -> dict[str, Any] | None:
    """Read the interpreter's command line. None for the forms that are rare in a job."""
    *options, target = words[1 : len(words) - len(sys.argv) + 1] or [""]
    kind = sys.argv[0] if sys.argv[0] in ("-m", "-c") else "script"
    if kind != "script" and options[-1:] != [kind]:
        return None
    if kind == "script" and not (os.path.isfile(target) and "-x" not in options):
        return None
    needless = (kind, "--", "-u" if os.environ.get("PYTHONUNBUFFERED", "0") not in "0" else "")
    options = [word for word in options if word not in needless]
    return {"kind": kind, "target": target, "options": options}


def _first_on_path(program: dict[str, Any]) -> list[str]:
    if getattr(sys.flags, "safe_path", False):
        return []
    if program["kind"] == "script":
        return [os.path.dirname(os.path.realpath(program["target"]))]
    return [os.getcwd() if program["kind"] == "-m" else ""]


def _preview(program: dict[str, Any], path: list[str], preload: list[str]) -> Preview:
    library = os.path.dirname(os.__file__)
    own = [one for one in path if not (one.startswith(library) or one.endswith("-packages"))]
    preview, target = Preview(own, preload), program["target"]
    if program["kind"] == "-m":
        preview.read_module(f"{target}.__main__", is_main=True)
    elif program["kind"] == "-c":
        preview.read_text(target, "the text after -c", is_main=True)
    else:
        preview.read_file(target, is_main=True)
    return preview


def _ask_as_its_workers_will(request: dict[str, Any]) -> None:
    """Make torchrun's request match its workers', so that one parent suits them all.

    torchrun itself computes nothing, so any parent is good enough for it.
    """
    words = [part for word in sys.argv[1:] for part in word.split("=", 1)]
    flags = [word.replace("-", "_") for word in words[:-1]]
    workers = os.environ.get("PET_NPROC_PER_NODE", "1")
    if "__nproc_per_node" in flags:
        workers = words[flags.index("__nproc_per_node") + 1]
    request["env"] = dict(os.environ)  # Python may have added LC_CTYPE
    if workers != "1":
        request["env"].setdefault("OMP_NUM_THREADS", "1")
    script = next((word for word in words if word.endswith(".py")), None)
    if request["first"]:
        request["first"] = [os.path.dirname(os.path.realpath(script)) if script else os.getcwd()]


def _read_own(name: str, end: str = "\0") -> list[str]:
    with open(f"/proc/self/{name}", "rb") as file:
        return os.fsdecode(file.read()).split(end)[:-1]
