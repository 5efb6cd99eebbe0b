"""Logging in with asyncssh, inside this process."""

import ctypes.util
import logging
import sys
import warnings

from sshlaunch import ssh

if ssh.may_patch:
    # asyncio would log a warning for each packet written to a connection that has just broken.
    logging.getLogger("asyncio").addFilter(lambda note: "socket.send() raised" not in str(note.msg))
    # To look for two optional C libraries, asyncssh runs ldconfig, gcc and ld, which is a third of
    # its import time. They add only UMAC and the sntrup key exchange, which the system's ssh has.
    warnings.filterwarnings("ignore", module=r"(asyncssh|cryptography)\b")
    _find_library, ctypes.util.find_library = ctypes.util.find_library, lambda name: None
    # asyncssh's optional X.509 support takes another fifth of that time, and OpenSSH has no X.509.
    sys.modules["asyncssh.crypto.x509"] = None  # type: ignore[assignment]
    try:
        import asyncssh  # noqa: F401
    finally:
        ctypes.util.find_library = _find_library
