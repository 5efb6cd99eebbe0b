"""The program that ssh runs to ask a question. It hands the question to the launcher."""

import os
import sys


def main() -> None:
    sys.path.insert(0, os.path.abspath(f"{__file__}/../../../.."))  # for this very sshlaunch
    from sshlaunch.wire import local
    from sshlaunch.wire.control import AskUser

    question = AskUser(
        ticket=os.environ["SSHLAUNCH_ASKPASS_TICKET"],
        kind=os.environ.get("SSH_ASKPASS_PROMPT", ""),
        prompt=sys.argv[1],
    )
    try:
        launcher = local.connect(f"{os.path.dirname(os.environ['SSH_ASKPASS'])}/socket")
        answer = local.BlockingLink(launcher).call(question)["answer"]
    except OSError:
        sys.exit(1)
    sys.stdout.buffer.write(f"{answer}\n".encode())


if __name__ == "__main__":
    main()
