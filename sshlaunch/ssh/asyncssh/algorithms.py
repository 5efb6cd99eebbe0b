"""The algorithms that asyncssh may use: those that ssh would allow, and no others."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import asyncssh

from sshlaunch.ssh.config_files import matches
from sshlaunch.ssh.reasons import NeedsOpenssh
from sshlaunch.ssh.settings import Settings

_CURVES = ("nistp256", "nistp384", "nistp521")
_HMACS = ("hmac-sha2-256", "hmac-sha2-512", "hmac-sha1")
_SIGNATURES = [
    "ssh-ed25519",
    *(f"ecdsa-sha2-{curve}" for curve in _CURVES),
    "sk-ssh-ed25519@openssh.com",
    "sk-ecdsa-sha2-nistp256@openssh.com",
    "rsa-sha2-512",
    "rsa-sha2-256",
]
_KEYS = [f"{name.partition('@')[0]}-cert-v01@openssh.com" for name in _SIGNATURES] + _SIGNATURES
# OpenSSH's defaults, for a launcher that has no ssh to ask.
_DEFAULTS = {
    "kexalgorithms": [
        "mlkem768x25519-sha256",
        "curve25519-sha256",
        "curve25519-sha256@libssh.org",
        *(f"ecdh-sha2-{curve}" for curve in _CURVES),
        "diffie-hellman-group-exchange-sha256",
        "diffie-hellman-group16-sha512",
        "diffie-hellman-group18-sha512",
        "diffie-hellman-group14-sha256",
    ],
    "ciphers": [
        "chacha20-poly1305@openssh.com",
        *(f"aes{bits}-gcm@openssh.com" for bits in (128, 256)),
        *(f"aes{bits}-ctr" for bits in (128, 192, 256)),
    ],
    "macs": [*(f"{name}-etm@openssh.com" for name in _HMACS), *_HMACS],
    "hostkeyalgorithms": _KEYS,
    "pubkeyacceptedalgorithms": _KEYS,
}


def allowed(settings: Settings, keyword: str) -> Sequence[str]:
    """Return the algorithms that `keyword` allows, in order of preference."""
    value = settings.get(keyword)
    if keyword == "pubkeyacceptedalgorithms":
        value = value or settings.get("pubkeyacceptedkeytypes")  # its name before OpenSSH 8.5
    return _choose(keyword, value, settings.written.get(keyword))


@functools.cache
def _choose(keyword: str, value: str | None, written: str | None) -> Sequence[str]:
    supported = _supported(keyword)
    wanted = _spell_out(value, _DEFAULTS[keyword], supported)
    usable = [name for name in dict.fromkeys(wanted) if name in supported]
    # Skipping the user's first choice, such as a post-quantum one, would weaken the connection.
    ranked = keyword in ("kexalgorithms", "ciphers") and written and written[0] not in "+-"
    if not usable or (ranked and usable[0] != wanted[0]):
        raise NeedsOpenssh(f"the algorithm {wanted[0] if wanted else value}")
    if keyword == "ciphers" and not written:
        usable.sort(key=lambda name: "-gcm@" not in name)  # GCM uses several times less CPU
    return usable


def _spell_out(value: str | None, default: Sequence[str], known: Sequence[str]) -> list[str]:
    if not value:
        return list(default)
    patterns = value.lstrip("+-^").split(",")
    if value[0] == "-":
        return [name for name in default if not matches(name, patterns)]
    named = [
        name
        for pattern in patterns
        for name in [it for it in known if matches(it, [pattern])] or [pattern]
    ]
    return {"+": [*default, *named], "^": [*named, *default]}.get(value[0], named)


def _supported(keyword: str) -> list[str]:
    if keyword == "kexalgorithms":
        names = asyncssh.kex.get_kex_algs()
    elif keyword == "ciphers":
        names = asyncssh.encryption.get_encryption_algs()
    elif keyword == "macs":
        names = asyncssh.mac.get_mac_algs()
    else:
        keys = asyncssh.public_key
        names = keys.get_certificate_algs() + keys.get_public_key_algs()
    return [name.decode() for name in names]
