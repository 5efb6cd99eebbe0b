"""Turn the words of a command line into a model and policies."""

from __future__ import annotations

import ast
import functools
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from sshlaunch.fsdp._plan import build
from sshlaunch.fsdp._policy import Policy, by_size, by_type, hybrid, per_expert
from sshlaunch.fsdp._rules import is_listed_expert
from sshlaunch.fsdp._tree import read_tree
from sshlaunch.wire.errors import InputError, LaunchError

MAX_POLICY_LENGTH = 2000
_MAKERS: dict[str, Callable[..., Policy]] = {
    "by_type": by_type,
    "by_size": by_size,
    "hybrid": hybrid,
    "per_expert": per_expert,
}
_POLICY_HINT = "write it as in Python, such as 'by_type(Block) | by_size(1e7)', or as MODULE:NAME"
_REFERENCE = re.compile(r"(?P<module>[^:()]+):(?P<name>[\w.]+)")


def load_model(reference: str) -> nn.Module:
    factory = _load(reference)
    if not callable(factory):
        raise InputError(
            f"{reference} is a {type(factory).__name__}, which cannot be called",
            "name a function or class that takes no arguments and returns the model",
        )
    with _users_code(
        f"cannot build {reference}",
        "it is called with no arguments on the meta device, where tensors have no values: "
        "build from a config, and load no weights",
    ):
        return build(factory)


def load_policy(text: str) -> Policy:
    """The text is parsed, never evaluated."""
    if len(text) > MAX_POLICY_LENGTH:
        raise InputError(f"a policy is limited to {MAX_POLICY_LENGTH} characters", _POLICY_HINT)
    if _REFERENCE.fullmatch(text):
        if not isinstance(policy := _load(text), Policy):
            raise InputError(f"{text} is a {type(policy).__name__}, not a policy", _POLICY_HINT)
        return policy
    try:
        return _policy(ast.parse(text.strip(), mode="eval").body)
    except LaunchError:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise InputError(f"cannot read the policy {text!r}: {cause}", _POLICY_HINT) from None


def likely_policies(model: nn.Module) -> list[Policy]:
    """Suggest policies to start from: by layer, by layer and expert, and by size."""
    nodes = read_tree(model)

    layers = {
        type(node.module).__name__: None
        for node in nodes
        if node.parent
        and isinstance(node.parent.module, nn.ModuleList | nn.Sequential)
        and node.children
        and not isinstance(node.module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        and not any(map(is_listed_expert, node.lineage()))
    }
    policies = [by_type(*layers)] if layers else []
    if any(map(is_listed_expert, nodes)):
        policies.append(policies[0] | per_expert() if policies else per_expert())
    total = sum(parameter.numel() for parameter in model.parameters())
    return [*policies, by_size(max(1, float(f"{total / 100:.0e}")))]


def _policy(expression: ast.expr) -> Policy:
    match expression:
        case ast.BinOp(left=left, op=ast.BitOr(), right=right):
            return _policy(left) | _policy(right)
        case ast.BinOp(left=left, op=ast.BitAnd(), right=right):
            return _policy(left) & _policy(right)
        case ast.Call(func=ast.Name(id=name)) if name in _MAKERS:
            return _call(_MAKERS[name], expression)
        case ast.Call(func=ast.Attribute(value=policy, attr="excluding")):
            return _call(_policy(policy).excluding, expression)
    raise ValueError(f"{ast.unparse(expression)} is not a call of {', '.join(_MAKERS)}")


def _call(function: Callable[..., Policy], call: ast.Call) -> Policy:
    keywords = {str(keyword.arg): _argument(keyword.value) for keyword in call.keywords}
    return function(*map(_argument, call.args), **keywords)


def _argument(expression: ast.expr) -> object:
    match expression:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="nn"), attr=name):
            return name
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(expression)
    raise ValueError(f"{ast.unparse(expression)} is not a number, a class name or a quoted path")


def _load(reference: str) -> object:
    if not (match := _REFERENCE.fullmatch(reference)):
        raise InputError(
            f"expected MODULE:FACTORY, not {reference!r}",
            "as in models.llama:build, or path/to/model.py:build",
        )
    name, folder = match["module"], os.getcwd()
    if name.endswith(".py"):
        if not os.path.isfile(name):
            raise InputError(f"{name} does not exist")
        name, folder = Path(name).stem, str(Path(name).resolve().parent)
    sys.path.insert(0, folder)
    with _users_code(
        f"cannot import {match['module']}",
        "run from the folder that holds it, and keep its training under "
        '`if __name__ == "__main__":`',
    ):
        module = importlib.import_module(name)
    try:
        return functools.reduce(getattr, match["name"].split("."), module)
    except AttributeError:
        raise InputError(
            f"{getattr(module, '__file__', None) or name} has no {match['name']}",
            "after the colon, name something that the module defines",
        ) from None


@contextmanager
def _users_code(failure: str, hint: str) -> Iterator[None]:
    """Report an exception in one line, with the last place in the user's own files."""
    try:
        yield
    except LaunchError:
        raise
    except (Exception, SystemExit) as error:
        libraries = ("<", os.path.dirname(__file__), os.path.dirname(os.__file__))
        places = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
        ]
        where = places[-1] if places else ""
        raise InputError(f"{failure}: {type(error).__name__}: {error}{where}", hint) from error
