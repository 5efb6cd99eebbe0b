"""The script with which every daemon begins: `daemon_main.py KIND LOCK LINK [JOB | QUEUE]`."""

import os
import sys


def main(kind: str, lock: int, link: int, *words: str) -> None:
    # Import this very sshlaunch, and nothing from the user's folder.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    import signal
    import socket

    from sshlaunch.ssh import allow_patching

    for number in (signal.SIGINT, signal.SIGHUP):  # these are for the command that has started us
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that the command has no child to reap
        os._exit(0)
    os.chdir("/")
    for fd in (lock, link):
        os.set_inheritable(fd, False)
    allow_patching()
    if kind == "job":
        from sshlaunch.jobs import daemon

        daemon.main(lock, socket.socket(fileno=link), *words)
    elif kind == "queue":
        from sshlaunch.queue import main as queue

        queue.main(socket.socket(fileno=link), *words)
    else:
        from sshlaunch.warm.daemon import main as warm

        warm.main(lock, socket.socket(fileno=link))
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
