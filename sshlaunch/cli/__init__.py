"""The commands: parse, call, render."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys

from sshlaunch.cli.hiding import hide_values
from sshlaunch.ssh import allow_patching
from sshlaunch.wire.errors import LaunchError


def main() -> None:
    _fill_closed_streams()
    hide_values()
    is_warm = "--warm" in sys.argv or os.environ.get("SSHLAUNCH_WARM") == "1"
    if is_warm and sys.argv[1:2] == ["run"] and sys.platform == "linux":
        try:
            from sshlaunch.warm.client.thin import run_in_fork

            run_in_fork()
        except KeyboardInterrupt:
            _leave_after_ctrl_c()
    run_command()


def run_command() -> None:
    allow_patching()
    _tune_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:])
    except LaunchError as error:
        _fail(error)
    except KeyboardInterrupt:
        _leave_after_ctrl_c()
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        _fail(LaunchError(str(error)))


def _tune_memory() -> None:
    # The imports make fewer objects; the default costs a fifth of the start.
    gc.set_threshold(100_000)
    # Free one large block. After that, glibc stops returning the memory of each chunk of output to
    # the kernel, which would cause new page faults for the next chunk.
    bytes(8 << 20)


def _fill_closed_streams() -> None:
    """Open /dev/null on closed fds 0-2, or a file that we open later would get the output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _leave_after_ctrl_c() -> None:
    """Skip Python's shutdown, in which another Ctrl-C would print a traceback or kill us.

    Import nothing here. Ctrl-C may have cut an import short, and asyncio then cannot be imported.
    """
    status = 128 + signal.SIGINT
    signal.signal(signal.SIGINT, lambda *_: os._exit(status))
    if screen := sys.modules.get("sshlaunch.cli.render.screen"):
        screen.leave(status)
    os._exit(status)


def _fail(error: LaunchError) -> None:
    from sshlaunch.cli.render.screen import leave
    from sshlaunch.notice import Notice
    from sshlaunch.output.terminal import Outlet

    Outlet(2).tell(Notice("error", error.message, error.hint))
    leave(error.exit_code)


def _resume_queue() -> None:
    from sshlaunch.jobs import pending

    if any(queue.may_need_daemon() for queue in pending.queues()):
        from sshlaunch.jobs.queue_link import resume
        from sshlaunch.output.terminal import Outlet

        for notice in resume():
            Outlet(2).tell(notice)


def _dispatch(words: list[str]) -> None:
    # `stop` resumes the queue later, so that the job to be stopped does not start first.
    if words and words[0] != "stop" and not {"-h", "--help", "--version"} & set(words[:2]):
        _resume_queue()
    from sshlaunch.cli import own_words, runwords

    if words and words[0] in own_words.TABLES:
        with contextlib.suppress(runwords.HelpWanted):
            own_words.carry_out(words[0], *own_words.read(words[0], words[1:]))
            return
    from sshlaunch.cli.app import app

    app(prog_name="sshlaunch")
