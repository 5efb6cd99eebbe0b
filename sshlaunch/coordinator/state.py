"""Where the launcher keeps what outlasts a command."""

from pathlib import Path

from sshlaunch.places import state_path


def state_folder() -> Path:
    return Path(state_path())
