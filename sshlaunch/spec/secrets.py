"""Tells which variables and files look like secrets, and so stay on the launcher unless named."""

from __future__ import annotations

import re
from pathlib import Path

from sshlaunch.spec.files.textfile import decode

MOST_BYTES = 1 << 16  # a larger file is no key and no env file

# Match whole words, so that TOKENIZERS, MAX_TOKENS and InfiniBand's PKEY do not count as secrets.
_SECRET_WORD = re.compile(
    r".*(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?)"
    r"|(.*API|ACCESS|SECRET|PRIVATE|AWS|HF|WANDB)?KEYS?|(SSH|DB|PG|ADMIN|USER)?(PASS|PWD?)"
    r"|AUTH|AUTHORIZATION|COOKIE|JWT|PAT|DSN|WEBHOOK"
)
# A tokenizer's special tokens, and the columns of a data set.
_SETTING = re.compile(
    r"(.*_)?((BOS|EOS|PAD|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE)_TOKEN(_ID)?"
    r"|(TEXT|LABEL|INPUT|OUTPUT|TARGET|IMAGE|PROMPT|ANSWER|METRIC|SORT)_KEYS?)"
)
_TOKEN = r"\b(?:hf_\w{30}|gh[pousr]_\w{30}|github_pat_|glpat-|sk-[\w-]{30}|xox[abp]-|AKIA\w{16}\b)"
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:(?![0-9]+/)[^\s@]+@|https?://[^/\s@]+@"  # a login inside a URL
    r"|(token|password|passwd|pwd|secret|(api|account|access).?key|signature|[?&]sig)[\"']?\s*[=:]"
    rf"|{_TOKEN}|\bbearer\s|PRIVATE KEY-----|/hooks\.slack\.com/|/api/webhooks/",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(
    r"(.*/)?(\.(ssh|aws|azure|gnupg|kube|netrc|git-credentials|pypirc|pgpass|s3cfg)|_netrc"
    r"|\.docker/config\.json|(\.?huggingface|gcloud)/(token|stored_tokens|credentials\.db)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(_sk)?|kaggle\.json|rclone\.conf|client_secret[^/]*\.json"
    r"|\.?(credentials|secrets)\.(json|ya?ml|toml|ini)|token\.json|[^/]*\.(p12|pfx|ppk|jks|keytab))"
)
# A key in PEM form, also inside JSON, or a file that holds nothing but a token.
_KEY = re.compile(rb"PRIVATE KEY(?: BLOCK)?-----(?:\r?\n|\\n)+(?:[\w+/]{20}|[A-Z][\w-]+: )")
# A package's or an index's URL with a login, as pip and uv take it.
_INDEX_LOGIN = re.compile(
    rf"""(?m)^[^#\n]*?(^-[ife]|[-\s]url|^url|-links|\s@|^)[\s="'\[]*[\w+]*https?://"""
    rf"([^/\s:@]*:[^/\s@$]+|{_TOKEN}[\w-]*)@".encode()
)
_LONE_TOKEN = re.compile(rf"{_TOKEN}[\w-]*\s*".encode())
_ENV_FILE = re.compile(
    r"\.(env|secrets?)([._-].*)?|.*\.env|(.*[._-])?(env|secrets?)\.sh|\.envrc|\.deepspeed_env|\.npmrc"
)
_REFERENCE = re.compile(
    r'"?\$([A-Z_]+|\{\w+(:[?-])?\}|\(cat [^()]*\))"?'
)  # to a secret kept elsewhere
_ASSIGNMENT = re.compile(r"(?m)^[^#\n=]*?(\w+) *(?:=|: ) *(.*?)(?:\s#.*)?\s*$")


def is_secret(name: str, value: str) -> bool:
    if _SECRET_VALUE.search(value):
        return True
    words = name.upper().split("_")
    if value.lower() in ("", "0", "1", "true", "false"):  # HF_HUB_DISABLE_IMPLICIT_TOKEN=1
        return False
    if words[-1] in ("PATH", "FILE", "DIR") or ("MAX" in words and value.isdigit()):
        return False
    if _SETTING.fullmatch(name.upper()):
        return False
    return any(_SECRET_WORD.fullmatch(word.rstrip("0123456789")) for word in words)


def is_credential(path: Path, *, is_file: bool) -> bool:
    """Whether the file or folder holds a private key or a login, by its name or its content."""
    if _CREDENTIALS.fullmatch(f"{path.parent.name}/{path.name}"):
        return True
    content = _read_small(path) if is_file and path.suffix not in (".py", ".md") else b""
    if path.suffix in (".txt", ".in", ".toml", ".conf") and _INDEX_LOGIN.search(content):
        return True
    return bool(_LONE_TOKEN.fullmatch(content) or _KEY.search(content))


def is_env_file(name: str) -> bool:
    return bool(_ENV_FILE.fullmatch(name)) and not re.search("example|sample|template", name)


def secrets_in(path: Path) -> list[str]:
    """Return the names of the secrets that an env file or a job file sets."""
    pairs = _ASSIGNMENT.findall(decode(_read_small(path)).replace("\r", "\n"))
    pairs = [(name, value) for name, value in pairs if not _REFERENCE.fullmatch(value)]
    return [name for name, value in pairs if is_secret(name, value.strip("'\""))]


def _read_small(path: Path) -> bytes:
    return path.read_bytes() if path.stat().st_size <= MOST_BYTES else b""
