"""The program that ssh runs to ask a question. It hands the question to the launcher."""

import json
import os
import socket
import sys


def main() -> None:
    question = [
        os.environ["SSHLAUNCH_ASKPASS_TICKET"],
        os.environ.get("SSH_ASKPASS_PROMPT", ""),
        sys.argv[1],
    ]
    with socket.socket(socket.AF_UNIX) as launcher:
        launcher.connect(os.path.join(os.path.dirname(os.environ["SSH_ASKPASS"]), "socket"))
        launcher.sendall(json.dumps(question).encode() + b"\n")
        answer = launcher.makefile("rb").readline()
    sys.stdout.buffer.write(answer)
    sys.exit(0 if answer else 1)


if __name__ == "__main__":
    main()
