"""`relay.py INIT_PID COMMAND...` runs COMMAND in a host's pid table, and stands in for it.

Joining a pid table takes a fork. nsenter's own parent half dies of Ctrl-C and passes no signal on,
so here the child gets the terminal, every signal is passed on, and its status becomes ours.
"""

import contextlib
import os
import signal
import sys

import linux

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1}


def become_foreground_job():
    old_group = os.getpgrp()
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        if os.tcgetpgrp(terminal.fileno()) == old_group:
            os.setpgid(0, 0)
            os.tcsetpgrp(terminal.fileno(), os.getpid())
    os.setpgid(0, 0)


def main():
    linux.fork_into_pid_table_of(sys.argv[1])
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD, signal.SIGTTOU})
    child = os.fork()
    if child == 0:
        linux.signal_me_when_parent_dies(signal.SIGKILL)
        become_foreground_job()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.execv(sys.argv[2], sys.argv[2:])
    while True:
        number = signal.sigwait({*PASSED_ON, signal.SIGCHLD})
        if number != signal.SIGCHLD:
            os.kill(child, number)
        elif (ended := os.waitpid(child, os.WNOHANG))[0]:
            break
    code = os.waitstatus_to_exitcode(ended[1])
    if code < 0:
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.kill(os.getpid(), -code)
    os._exit(code)


if __name__ == "__main__":
    main()
