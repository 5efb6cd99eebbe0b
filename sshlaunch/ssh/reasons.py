"""Why a host could not be reached, in the same words for every transport.

No message holds the host's name, so that equal ones can be folded.
"""

from __future__ import annotations

import errno
import os
import re
import socket

from sshlaunch.wire.errors import LoginRefused, Unreachable

TRY_SSH = "see whether `ssh HOST` works from here"
_IS_IT_UP = "check that the host is up, and that no firewall or VPN is in the way"
_BY_ERRNO = {
    errno.ECONNREFUSED: "check that sshd runs there; --ssh-port sets another port",
    errno.EHOSTUNREACH: _IS_IT_UP,
    errno.ENETUNREACH: _IS_IT_UP,
    errno.ETIMEDOUT: _IS_IT_UP,
    errno.EMFILE: "raise the launcher's limit with `ulimit -n`",
}
LINK = re.compile(r"https?://\S+")
# What sshd sends in place of its version when it turns a client away. Before 8.2 it sends nothing.
BUSY_NOTICE = re.compile(b"Exceeded MaxStartups|Not allowed at this time")


class NeedsOpenssh(Exception):
    """asyncssh cannot honour the setting that the text names. No login has been tried."""


class MayNeedOpenssh(NeedsOpenssh):
    """The host hung up in the key exchange, by accident or because no algorithm is shared."""


class TurnedAway(Exception):
    """sshd closed the connection before it saw any key or password, so a retry is safe."""

    def __init__(self, proxy: str = "") -> None:
        self.proxy = proxy  # set if that was the sshd of a jump host, and not the host's own

    def timed_out(self, seconds: float) -> Unreachable:
        message = f"the host kept closing the connection before login for {seconds:g} s"
        hint = "sshd does so when logins exceed its MaxStartups; wait, or raise --connect-timeout"
        return at(self.proxy, Unreachable(message, hint))


def printable(text: str) -> str:
    """Text from another machine, made safe for a terminal."""
    return "".join(each if each.isprintable() or each == "\n" else " " for each in text)


def last_line(text: str) -> str:
    return printable(text.strip().rpartition("\n")[2])[:300]


def timed_out(seconds: float) -> Unreachable:
    return Unreachable(f"timed out after {seconds:g} s", f"{_IS_IT_UP}; or raise --connect-timeout")


def timed_out_after_banner(seconds: float, banner: str) -> Unreachable:
    lines = banner.splitlines()
    said = last_line("\n".join([line for line in lines if LINK.search(line)] or lines))
    hint = f"if it asks for something, do that in time, or raise --connect-timeout; else {TRY_SSH}"
    return Unreachable(f"timed out after {seconds:g} s; during the login it said: {said}", hint)


def unknown_name() -> Unreachable:
    return Unreachable("unknown host name", "check the spelling, or add it to your ssh config")


def with_address(error: Unreachable, address: str, port: int) -> Unreachable:
    """An alias or a stale entry of the ssh config may have led somewhere else."""
    if error.message != "connection refused":
        return error
    return Unreachable(f"connection refused at {address} port {port}", error.hint)


def hung_up() -> Unreachable:
    return Unreachable("the connection was closed before login", TRY_SSH)


def login_refused(user: str, hint: str | None = None) -> LoginRefused:
    usual = "add your key with `ssh-copy-id HOST`, or choose a login with --user and --identity"
    return LoginRefused(f"permission denied for user {user}", hint or usual)


def cannot_ask_password(user: str) -> LoginRefused:
    hint = "there is no terminal to ask for a password on; add your key with `ssh-copy-id HOST`"
    return login_refused(user, hint)


def cannot_ask_passphrase(user: str, path: str) -> LoginRefused:
    return login_refused(user, f"{path} needs its passphrase; load it with `ssh-add`")


def unknown_host_key() -> LoginRefused:
    hint = "log in once with `ssh HOST` to check and save it, or pass --host-keys accept-new"
    return LoginRefused("its host key is not known", hint)


def changed_host_key() -> LoginRefused:
    hint = "this may be an attack; if the host was reinstalled, run `ssh-keygen -R HOST`"
    return LoginRefused("its host key has changed", hint)


def revoked_host_key() -> LoginRefused:
    return LoginRefused("its host key is revoked", "ask the host's administrator")


def from_os_error(error: OSError) -> Unreachable:
    if isinstance(error, socket.gaierror):
        return unknown_name()
    if error.errno in (errno.ECONNRESET, errno.EPIPE):
        return hung_up()
    message = os.strerror(error.errno).lower() if error.errno else str(error)
    if error.filename:
        message = f"{error.filename}: {message}"
    return Unreachable(message, _BY_ERRNO.get(error.errno or 0, TRY_SSH))


def from_text(text: str) -> Unreachable | None:
    """Recognise an error message of ssh, or of a jump host."""
    if "REVOKED HOST KEY" in text or "revoked by file" in text:
        return revoked_host_key()
    if "Host key verification failed" in text:
        changed = "HAS CHANGED" in text or "differs from the key" in text
        return changed_host_key() if changed else unknown_host_key()
    if denied := re.search(r"^(.+)@\S+: Permission denied", text, re.MULTILINE):
        return login_refused(printable(denied[1]))
    if "Too many authentication failures" in text:
        hint = "name the right one with --identity, or with IdentityFile in your ssh config"
        return LoginRefused("it refused the login after too many wrong keys", hint)
    if kind := re.search(r"no matching (.+?) found", text, re.IGNORECASE):
        return LoginRefused(f"no {kind[1]} in common", TRY_SSH)
    if re.search("Could not resolve|name resolution|service not known|nodename nor", text):
        return unknown_name()
    if "dministratively prohibited" in text:
        return Unreachable("the jump host does not allow forwarding", TRY_SSH)
    for number in _BY_ERRNO:
        if os.strerror(number) in text:
            return from_os_error(OSError(number, ""))
    return None


def complaint(stderr: str) -> str:
    """Return the last line from ssh or a ProxyCommand that says more than "connection closed"."""
    noise = "exchange_identification|banner exchange: .*Broken pipe|Connection (closed|reset)"
    noise += "|Permanently added"
    return last_line("\n".join(it for it in stderr.splitlines() if not re.search(noise, it)))


def host_named_in(text: str) -> str | None:
    """Return the host that an error or a question from ssh is about."""
    before = "connect to host |resolve hostname |Host key for |is known for |authenticity of host '"
    name = re.search(rf"(?:{before})\[?([\w.:%-]*\w)", text) or re.search(
        r"@([\w.:%-]+)(?:: Permission denied|'s password|\) )", text
    )
    return name[1] if name else None


def at(where: str, error: Unreachable) -> Unreachable:
    return type(error)(f"{where}: {error.message}", error.hint) if where else error
