"""--sweep: its values, and the job that each combination of them makes.

In a word of the command, `{NAME}` becomes the value. In shell text it becomes a reference to a
variable that holds the value, so that the shell never reads a value as code.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from sshlaunch.spec.checks import Objection
from sshlaunch.spec.given import Given
from sshlaunch.spec.model import Command, Continued, InputWarning, JobSpec
from sshlaunch.spec.options.command import build_command
from sshlaunch.spec.values import job_name
from sshlaunch.wire.errors import InputError

MAX_JOBS = 10_000
VARIABLE_START = "_SWEEP_"
Sweep = tuple[tuple[str, tuple[str, ...]], ...]

_NAME = r"[A-Za-z_][\w.-]*"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_NAME})\}}", re.ASCII)  # ${NAME} is left to the shell
_SHELL_FLAGS = re.compile(r"-[a-z]*c")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_HERE_DOCUMENT = re.compile(r"<<-?[ \t]*(\\?)(['\"]?)(\w+)\2")
# How to refer to a variable inside each kind of quotes. Unquoted text counts as "(".
_REFERENCES = {"'": "'\"${%s}\"'", "$'": "'\"${%s}\"$'", '"': "${%s}", "((": "${%s}"}


class Variant(NamedTuple):
    """What differs between the jobs of a sweep."""

    command: Command
    name: str | None
    values: tuple[tuple[str, str], ...] = ()
    continues: Continued | None = None  # for `rerun`
    repeats: str | None = None


def read_sweep(given: Given) -> Sweep:
    """From `NAME=V1,V2`, a mapping of names to values, or a list of these."""
    sweep: dict[str, tuple[str, ...]] = {}
    for item in given.items():
        if item.is_mapping:
            pairs = list(item.mapping().items())
        else:
            name, equals, text = item.raw().partition("=")
            if not equals:
                raise item.error(f"{name!r} has no values", "write NAME=V1,V2, as in lr=0.1,0.01")
            pairs = [(name.strip(), item.part(text))]
        for name, values in pairs:
            if not re.fullmatch(_NAME, name, re.ASCII):
                hint = "use letters, digits and . _ -, starting with a letter"
                raise item.error(f"{name!r} is not a valid name", hint)
            if name in sweep:
                raise item.error(f"{name} is given twice", f"list all its values once: {name}=1,2")
            sweep[name] = _read_values(name, values)
    if (jobs := math.prod(map(len, sweep.values()))) > MAX_JOBS:
        text = f"that makes {jobs:,} jobs, but the limit is {MAX_JOBS:,}"
        raise given.error(text, "give fewer values, or submit several sweeps")
    return tuple(sweep.items())


def _read_values(name: str, given: Given) -> tuple[str, ...]:
    if given.is_list:
        values = [item.raw() for item in given.items()]
    else:
        values = [one.strip().replace(r"\,", ",") for one in _split_at_commas(given.raw())]
    if not values or not (given.is_list or all(values)):
        hint = r"write V1,V2, and \, for a comma inside a value; an empty value needs a job file"
        raise given.error(f"{name} has an empty value", hint)
    return tuple(values)


def _split_at_commas(text: str) -> list[str]:
    """A comma inside brackets is part of a value, as in Hydra. Unless a bracket never closes."""
    parts, values, depth = re.split(r"(?<!\\),", text), list[str](), 0
    for part in parts:
        values.append(f"{values.pop()},{part}" if depth else part)
        for letter in part:
            depth = max(0, depth + (letter in "([{") - (letter in ")]}"))
    return parts if depth else values


def with_fixed(sweep: Sweep, values: Iterable[tuple[str, str]]) -> Sweep:
    return tuple({**{name: (value,) for name, value in values}, **dict(sweep)}.items())


def without_placeholders(given: Given, sweep: Sweep) -> Given:
    """Fill the placeholders with a dummy value, so that the name can be validated now."""
    return given.part(_fill(given.text(), dict.fromkeys(dict(sweep), "x")))


def doubts(spec: JobSpec) -> list[InputWarning]:
    text = "--max-running counts only the jobs of one --sweep, and this is a single job"
    hint = "to run jobs one after another, use --after JOB"
    return [InputWarning(text, hint)] if spec.max_running and not spec.sweep else []


def about_unused(sweep: Sweep, command: Command) -> list[Objection]:
    used = set(_PLACEHOLDER.findall(" ".join(command.argv)))
    return [
        Objection(
            "unused-sweep",
            f"--sweep: the command has no {{{name}}}, so its values would not reach the jobs",
            f"write {{{name}}} in the command, with no $ before it",
        )
        for name, _ in sweep
        if name not in used
    ]


def variants(spec: JobSpec) -> list[Variant]:
    """Return a variant for each combination of values. The last name changes fastest."""
    if not spec.sweep:
        return [Variant(spec.command, spec.name)]
    names = [name for name, _ in spec.sweep]
    _refuse_other_placeholders(spec, names)
    argv, texts = list(spec.command.argv), set(_shell_texts(spec.command))
    for position in texts:
        argv[position] = _refer_to_variables(argv[position], names)
    found = []
    for combination in itertools.product(*(values for _, values in spec.sweep)):
        values = dict(zip(names, combination, strict=True))
        words = [word if n in texts else _fill(word, values) for n, word in enumerate(argv)]
        command = replace(spec.command, argv=tuple(words))
        if command.kind == "program" and words[0] != argv[0]:  # it may now be a script
            command = build_command(Given(words, "--sweep"), None, None)[0]
        found.append(Variant(command, fill_name(spec.name, values), tuple(values.items())))
    return found


def _refuse_other_placeholders(spec: JobSpec, names: list[str]) -> None:
    """All jobs would get the same text there, and might overwrite each other's files."""
    texts = {"--setup": spec.setup, "--workdir": spec.workdir, "--on-end": spec.on_end}
    texts |= {"--log-dir": spec.log_dir, "--python": spec.python, "--image": spec.image}
    texts |= {f"the variable {name}": value for name, value in spec.environment.explicit.items()}
    for where, text in texts.items():
        for name in set(_PLACEHOLDER.findall(text or "")).intersection(names):
            raise InputError(
                f"--sweep: {where} has {{{name}}}, but it is replaced only in the command and name",
                f"pass it in the command instead, as in `train.py --out runs/{{{name}}}`",
            )


def variables(values: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return the variables that a job's shell text refers to."""
    return {_variable(number): value for number, (_, value) in enumerate(values)}


def _variable(number: int) -> str:
    return f"{VARIABLE_START}{number}"


def _fill(word: str, values: Mapping[str, str]) -> str:
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), word)


def fill_words(words: Iterable[str], values: Mapping[str, str]) -> list[str]:
    return [_fill(word, values) for word in words]


def fill_name(template: str | None, values: Mapping[str, str]) -> str | None:
    plain = {name: re.sub(r"[^A-Za-z0-9_.-]", "_", value) for name, value in values.items()}
    return template and job_name(Given(_fill(template, plain).lstrip("_.-")[:64], "--name"))


def _shell_texts(command: Command) -> Iterator[int]:
    """The positions of the words that a shell will read, as in `bash -c TEXT`."""
    if command.kind == "text":
        yield 0
    elif command.kind == "program":
        has_shell = False
        for position, word in enumerate(command.argv[:-1]):
            if has_shell and _SHELL_FLAGS.fullmatch(word):
                yield position + 1
                return
            has_shell = has_shell or os.path.basename(word) in _SHELLS


def _refer_to_variables(text: str, names: list[str]) -> str:
    """Replace each placeholder with a variable, quoted so that the shell never splits it."""
    done, position = [], 0
    inside: list[str] = []  # the quotes and brackets that are open
    documents: list[re.Match[str]] = []  # the here-documents that begin after this line
    while position < len(text):
        quote, found = inside[-1] if inside else "(", _PLACEHOLDER.match(text, position)
        if found and found[1] in names:
            done.append(_REFERENCES.get(quote, '"${%s}"') % _variable(names.index(found[1])))
            position = found.end()
            continue
        token = _next_token(text, position, inside)
        if token == "<<" and (document := _HERE_DOCUMENT.match(text, position)):
            documents.append(document)
            token = document[0]
        done.append(token)
        position += len(token)
        while token == "\n" and quote not in _REFERENCES and documents:
            body, position = _here_document(text, position, documents.pop(0), names)
            done.append(body)
    return "".join(done)


def _next_token(text: str, position: int, inside: list[str]) -> str:
    """Return the next token, and record in `inside` what it opens or closes."""
    quote = inside[-1] if inside else "("
    pattern = {
        "'": r".",
        "$'": r"\\.|.",
        '"': r"\\.|\$\(\(|\$\(|.",
        "((": r"\)\)|\([^()]*?\)(?<!\}\))|.",
    }.get(quote, r"\\.|(?<![^\s;&|(])#[^\n]*|\$?\(\(|\$[(']|<<<?|.")
    found = re.compile(pattern, re.DOTALL).match(text, position)
    token = found[0] if found else text[position]
    if token == {"$'": "'", "(": ")", "((": "))"}.get(quote, quote):
        del inside[-1:]
    elif quote == '"':
        inside += {"$((": ["(("], "$(": ["("], "`": ["`"]}.get(token, [])
    elif quote in ("(", "`") and token in ("'", "$'", '"', "`", "(", "$(", "((", "$(("):
        inside.append(token if token == "$'" else token.lstrip("$"))
    return token


def _here_document(text: str, start: int, head: re.Match[str], names: list[str]) -> tuple[str, int]:
    """Return a here-document's body with variables put in, and the position after it."""
    last = re.compile(rf"^\t*{head[3]}$", re.MULTILINE).search(text, start)
    end = last.end() if last else len(text)
    references = {name: "${" + _variable(number) + "}" for number, name in enumerate(names)}
    body = _fill(text[start:end], references)
    if body != text[start:end] and (head[1] or head[2]):
        raise InputError(
            f"--sweep: a value cannot go into the quoted here-document {head[3]}",
            "pass the value as an argument, or take the quotes off that word",
        )
    return body, end
