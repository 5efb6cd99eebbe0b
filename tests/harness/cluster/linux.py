"""The few system calls that the os module lacks. Also imported by the two scripts beside it."""

import ctypes
import os

NEWNS, NEWUTS, NEWIPC, NEWPID, NEWNET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
BIND, RECURSIVE, PRIVATE = 0x1000, 0x4000, 0x40000
_PR_SET_PDEATHSIG = 1

_libc = ctypes.CDLL(None, use_errno=True)


def _check(result, what):
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), what)


def unshare(flags):
    _check(_libc.unshare(flags), "unshare")


def mount(source, target, kind="", flags=0, options=""):
    source, path, kind, options = map(os.fsencode, (source, target, kind, options))
    _check(_libc.mount(source, path, kind, ctypes.c_ulong(flags), options), target)


def fork_into_pid_table_of(pid):
    """Make this thread's future children members of the pid namespace that `pid` is in."""
    descriptor = os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY)
    try:
        _check(_libc.setns(descriptor, NEWPID), "setns")
    finally:
        os.close(descriptor)


def signal_me_when_parent_dies(number):
    _check(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)), "prctl")
