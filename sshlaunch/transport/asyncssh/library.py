"""Imports asyncssh quietly and quickly. Every other module takes it from here."""

from __future__ import annotations

import ctypes.util
import warnings

__all__ = ["asyncssh"]

# To look for two optional C libraries, asyncssh runs ldconfig, gcc and ld, which is a third of its
# import time. They add only UMAC and the sntrup key exchange, and the system's ssh has those.
_find_library = ctypes.util.find_library
ctypes.util.find_library = lambda name: None
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import asyncssh
finally:
    ctypes.util.find_library = _find_library

warnings.filterwarnings("ignore", module=r"asyncssh\b")
