"""sshlaunch in a real pseudo-terminal, with its screen as a person would see it."""

import fcntl
import os
import pty
import select
import struct
import termios

import pyte

from tests.harness.cluster.processes import wait_until


class Terminal:
    def __init__(self, launcher, *words, env=None, columns=80, lines=60):
        self.raw = b""
        self.screen = pyte.Screen(columns, lines)
        self._stream = pyte.ByteStream(self.screen)
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.running = launcher.start(
            *words,
            env={"TERM": "xterm", **(env or {})},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.hang_up()

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
        self._master = None

    @property
    def rows(self):
        self._read()
        return [row.rstrip() for row in self.screen.display]

    @property
    def text(self):
        return "\n".join(self.rows).rstrip()

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def until(self, text, times=1):
        try:
            wait_until(lambda: self.text.count(text) >= times, text, timeout=150)
        except TimeoutError:
            raise AssertionError(f"no {text!r} on the screen:\n{self.text}") from None

    def finish(self, status):
        wait_until(lambda: self._read() or self.running.process.poll() is not None, "the end", 150)
        assert self.running.status == status, self.text
        self._read()

    def _read(self):
        while self._master is not None and select.select([self._master], [], [], 0.02)[0]:
            try:
                data = os.read(self._master, 1 << 16)
            except OSError:
                return
            self.raw += data
            self._stream.feed(data)
