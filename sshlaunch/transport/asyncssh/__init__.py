"""Logging in with asyncssh, inside this process."""

import ctypes.util
import warnings

from sshlaunch import transport

if transport.may_patch:
    # To look for two optional C libraries, asyncssh runs ldconfig, gcc and ld, which is a third of
    # its import time. They add only UMAC and the sntrup key exchange, which the system's ssh has.
    warnings.filterwarnings("ignore", module=r"(asyncssh|cryptography)\b")
    _find_library, ctypes.util.find_library = ctypes.util.find_library, lambda name: None
    try:
        import asyncssh  # noqa: F401
    finally:
        ctypes.util.find_library = _find_library
