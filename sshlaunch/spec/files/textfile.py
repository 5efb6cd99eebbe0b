"""Read a small text file, whichever editor or system saved it."""

from __future__ import annotations

import json
import os
import re

from sshlaunch.spec.given import Given, suggest
from sshlaunch.wire.errors import InputError

MAX_FILE_BYTES = 4_000_000

# Web pages and chat programs leave these in pasted text. They look like a space, or like nothing.
ODD_SPACES = "\u00a0\u2000-\u200a\u202f\u205f\u3000"
INVISIBLE = "\u00ad\u200b-\u200f\u2060\ufeff"


def read_text(source: Given) -> str:
    """Return the text of the file that `source` names, with `\\n` for every line end."""
    path = source.path()
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)  # a pipe has no size to ask for
    except OSError as error:
        raise unreadable(source, error) from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than 4 MB", "check that this is the file you meant")
    text = decode(data).removesuffix("\x1a")  # DOS's end-of-file mark
    if re.search("[\0-\x08]", text):
        raise InputError(f"{path} is not a text file", "save it as plain text, in UTF-8")
    # Files joined with `cat` may have a byte-order mark at the start of each part.
    text = re.sub("(?m)^\ufeff+", "", re.sub(r"\r{1,2}\n|\r", "\n", text))
    if text.lstrip().startswith("```"):  # pasted from a README with its fence
        text = re.sub(r"(?m)^```\w* *$", "", text)
    return text


def decode(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Other bytes become U+FFFD, which only a comment may hold."""
    return data.decode(json.detect_encoding(data), "replace")


def unreadable(source: Given, error: OSError) -> InputError:
    path = source.path()
    hint = "name a file that you may read"
    if isinstance(error, FileNotFoundError):
        folder, name = os.path.split(path)
        hint = "a path in a job file starts from that file's folder" if source.file else hint
        if os.path.isdir(folder or ".") and os.access(folder or ".", os.R_OK):
            hint = suggest(name, set(os.listdir(folder or ".")) - {name}, hint)
        return source.error(f"{path} does not exist", hint)
    return source.error(f"cannot read {path}: {error.strerror}", hint)
