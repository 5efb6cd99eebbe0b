"""Read YAML into values that remember their lines.

`yaml.safe_load` is not enough. It forgets lines, silently accepts a repeated key, and guesses
types: the host `no` becomes False, `010` becomes 8, and the argument `1.10` becomes 1.1. So we
build the tree from PyYAML's events. Every scalar stays text. An alias is not copied, but its size
counts towards the limit.
"""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator

import yaml

from sshlaunch.spec.files.textfile import INVISIBLE, ODD_SPACES
from sshlaunch.spec.given import Given
from sshlaunch.wire.errors import InputError

_MAX_DEPTH = 20
_MAX_VALUES = 500_000  # with aliases expanded; long text counts as several
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_BLANK = f"[ \t{ODD_SPACES}{INVISIBLE}]"
_LAYOUT = re.compile(rf"^{_BLANK}*(?:-{_BLANK}+)*(?:[\w-]+{_BLANK}*:{_BLANK}+)?", re.MULTILINE)
_QUOTE_HINT = "check the indentation, and put quotes around text that holds : # [ { * or &"


def parse_yaml(text: str, path: str) -> Given:
    """Return the document. Its lists and mappings hold `Given` values."""
    text = textwrap.dedent(_LAYOUT.sub(_plain_layout, text))
    try:
        return _Builder(text, path).document()
    except yaml.YAMLError as error:
        failure = error
    # YAML forbids tabs as indentation. Replace them only after a failure, as they may be content.
    tabbed = re.search(r"(?m)^ *\t[ \t]*[^\s#]", text)
    untabbed = re.sub(r"(?m)^[ \t]+", lambda match: match[0].expandtabs(2), text)
    if tabbed and re.search(r"(?m)^ +\t*[^\s#]", text):
        line = text.count("\n", 0, tabbed.start()) + 1
        raise Given(None, file=path, line=line).error(
            "this line is indented with a tab, and others with spaces", "use spaces throughout"
        )
    if untabbed != text:
        return parse_yaml(untabbed, path)
    raise _syntax_error(failure, text, path)


def _plain_layout(match: re.Match[str]) -> str:
    return re.sub(f"[{ODD_SPACES}]", " ", re.sub(f"[{INVISIBLE}]", "", match[0]))


def _syntax_error(error: yaml.YAMLError, text: str, path: str) -> InputError:
    """Describe the error without PyYAML's excerpt of the file, which may hold a secret."""
    line, problem = None, "it holds a control character"
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line, problem = error.problem_mark.line + 1, error.problem or "bad syntax"
        if error.context_mark and re.search("quoted|simple key|flow", error.context or ""):
            line = error.context_mark.line + 1  # where the unclosed quote, key or bracket began
    elif control := re.search("[\0-\x08\x0b-\x1f\x7f-\x9f]", text):
        line = text.count("\n", 0, control.start()) + 1
    if line and "\ufffd" in "".join(text.split("\n")[line - 1 : line]).partition(" #")[0]:
        return Given(None, file=path, line=line).not_utf8()
    return Given(None, file=path, line=line).error(f"not valid YAML: {problem}", _QUOTE_HINT)


class _Builder:
    def __init__(self, text: str, path: str) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(text, Loader=_LOADER)
        self._path = path
        self._anchors: dict[str, tuple[Given, int]] = {}
        self._weight = 0

    def document(self) -> Given:
        document = Given(None, file=self._path)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if node.value == "":
                    continue
                if document.value is not None:
                    raise node.error("a second YAML document starts here", "remove the --- line")
                document = node
        return document

    def _at(self, event: yaml.Event, value: object = None) -> Given:
        line = event.start_mark.line + 1 if event.start_mark else None
        return Given(value, file=self._path, line=line)

    def _node(self, event: yaml.NodeEvent, depth: int) -> Given:
        if depth > _MAX_DEPTH:
            raise self._at(event).error("nested too deeply", f"the limit is {_MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._at(event).error("this * names no earlier anchor", _QUOTE_HINT)
            node, weight = self._anchors[event.anchor]
            self._weigh(event, weight)
            return node
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise self._at(event).error("YAML tags are not read", "quote text that starts with !")
        weight_before = self._weight
        self._weigh(event, 1)
        if isinstance(event, yaml.ScalarEvent):
            self._weigh(event, len(event.value) // 32)
            node = self._at(event, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = self._at(event, [self._node(item, depth + 1) for item in self._children()])
        else:
            node = self._at(event, self._mapping(depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = node, self._weight - weight_before
        return node

    def _children(self) -> Iterator[yaml.NodeEvent]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Given]:
        merged: dict[str, Given] = {}
        own: dict[str, Given] = {}
        children = self._children()
        for key_event in children:
            key = self._node(key_event, depth)
            value_event = next(children)
            value = self._node(value_event, depth)
            name = key.raw()
            if name == "<<":
                for source in value.items():
                    merged = source.mapping() | merged
            elif name in own:
                raise key.error(f"{name} is already set on line {own[name].line}", "keep one")
            else:
                own[name] = key.part(None if _is_null(value_event) else value.value)
        return merged | own

    def _weigh(self, event: yaml.Event, weight: int) -> None:
        self._weight += weight
        if self._weight > _MAX_VALUES:
            raise self._at(event).error(
                f"more than {_MAX_VALUES:,} values, counting what aliases stand for",
                "use ranges such as gpu[001-200], and `defaults:` for what hosts share",
            )


def _is_null(event: yaml.Event) -> bool:
    return isinstance(event, yaml.ScalarEvent) and event.implicit[0] and event.value in _NULLS
