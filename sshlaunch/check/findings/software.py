"""The table rows about the login, the Python, and the environment that a job would get."""

from __future__ import annotations

from sshlaunch.check.findings.model import Cell, Cluster, Problem, Seen, Topic, warning
from sshlaunch.diagnose.symptoms import LOGIND, NO_TORCH_HINT
from sshlaunch.notice import count
from sshlaunch.spec.secrets import is_secret

SAME_TORCH = "install the same build of torch on all nodes, or name a shared --python"


def _login(node: Seen, cluster: Cluster) -> Cell:
    return Cell(f"ok, as {node.details.user}" if node.details else "ok")


def _image(node: Seen, cluster: Cluster) -> Cell | None:
    container = node.facts and node.facts.container
    return Cell(f"starts, with {container['runtime']}") if container else None


def _python(node: Seen, cluster: Cluster) -> Cell | None:
    if not (node.facts and node.details):
        return None
    if node.facts.python is None:
        return Cell("none", [Problem("error", "found no Python for the job", NO_TORCH_HINT)])
    if node.details.python_version is None:
        text = f"{node.facts.python} does not start"
        return Cell(text, [Problem("error", text, "run it there to see why, or give --python")])
    return Cell(f"{node.details.python_version} {node.facts.python}")


def _torch(node: Seen, cluster: Cluster) -> Cell | None:
    if not (node.facts and node.facts.python) or {"python", "setup"} & set(node.errors):
        return None
    if not node.facts.has_torch:
        text = f"{node.facts.python} has no torch, so there is no torchrun"
        return Cell("none", [Problem("error", text, NO_TORCH_HINT)])
    return Cell(node.facts.torch_version or "unknown version")


def _logind(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.details:
        return None
    problems = [
        Problem("warning", f"{effect} ({hazard})", fix)
        for hazard, (effect, fix) in LOGIND.items()
        if hazard in node.details.logind
    ]
    return Cell(", ".join(node.details.logind) or "does not kill detached jobs", problems)


def _container(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.details or (node.facts and node.facts.container):
        return None
    lacking = node.details.lacking
    if not node.details.container:
        return Cell("no")
    if lacking is None:
        return Cell("yes; its variables cannot be read")
    if not lacking:
        return Cell("yes; an SSH login has its paths and settings")
    lines = [_describe(name, value) for name, value in lacking.items()]
    lead = "the container has paths or settings that an SSH login, and so a job, lacks:"
    fix = "add to a path with --setup 'export PATH=DIR:$PATH'; give a setting with -x"
    names = ", ".join(lacking) if len(lacking) <= 3 else count(len(lacking), "variable")
    return Cell(
        f"yes; an SSH login has other values of {names}", warning("\n  ".join([lead, *lines]), fix)
    )


def _describe(name: str, value: str | None) -> str:
    if value is None or is_secret(name, value):
        return name
    return (
        f"{name}={value}" if name.startswith("NCCL_") else f"in {name}: {value.replace(':', ', ')}"
    )


LOGIN = Topic("login", _login)
IMAGE = Topic("image", _image)
SETUP = Topic("setup", lambda node, cluster: None)  # this row appears only for an error
PYTHON = Topic("python", _python)
TORCH = Topic("torch", _torch)
LOGOUT = Topic("logind", _logind)
CONTAINER = Topic("container", _container)
