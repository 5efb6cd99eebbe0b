"""Starting the job's processes."""

from __future__ import annotations

import errno
import os
import resource
import signal

from .paths import AttemptFolder

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def raise_limits() -> None:
    """SSH sessions start with soft limits that are too low for RDMA and for DataLoaders."""
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        hard = resource.getrlimit(limit)[1]
        try:
            resource.setrlimit(limit, (hard, hard))
        except (OSError, ValueError):
            continue


def install_hook(folder: AttemptFolder, files: dict[str, str], env: dict[str, str]) -> None:
    for name, text in files.items():
        folder.keep(f"scratch/hook/{name}", text.encode())
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [folder.hook, env.get("PYTHONPATH")]))
    env["_SSHLAUNCH_SCRATCH"] = folder.scratch


def spawn(argv: list[str], env: dict[str, str], stdio: tuple[int, int, int], workdir: str) -> int:
    """Start a process in a session of its own, with no signal ignored or blocked."""
    os.chdir(workdir)
    try:
        return _start(argv, env, stdio)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
        return _start(["/bin/sh", *argv], env, stdio)


def _start(argv: list[str], env: dict[str, str], stdio: tuple[int, int, int]) -> int:
    try:
        return os.posix_spawn(
            argv[0],
            argv,
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, fd, target) for target, fd in enumerate(stdio)],
            setsid=True,
            setsigdef=CATCHABLE,
            setsigmask=(),
        )
    except NotImplementedError:  # conda builds Python for a libc whose posix_spawn has no setsid
        return _fork(argv, env, stdio)


def _fork(argv: list[str], env: dict[str, str], stdio: tuple[int, int, int]) -> int:
    import subprocess

    def reset_signals() -> None:
        for number in CATCHABLE:
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    process = subprocess.Popen(
        argv,
        env=env,
        stdin=stdio[0],
        stdout=stdio[1],
        stderr=stdio[2],
        close_fds=False,
        start_new_session=True,
        preexec_fn=reset_signals,
    )
    process.returncode = 0  # so that Popen never reaps the process; our caller needs the status
    return process.pid
