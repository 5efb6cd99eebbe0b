from pathlib import Path

import pytest

from sshlaunch.spec.build import build_hosts, build_spec
from sshlaunch.wire.errors import InputError

ROOT = Path(__file__).resolve().parents[3]


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def hosts_in(content):
    return list(build_hosts({"hostfile": write("hostfile", content)}))


def spec(**options):
    return build_spec({"hosts": "ash,birch", "command": ["train.py"], **options})


def job(content, **flags):
    return build_spec({"job": write("job.yaml", content), **flags})


def refusal(function, *arguments, **options):
    """Return `message | hint` of the InputError that a call must raise."""
    with pytest.raises(InputError) as caught:
        function(*arguments, **options)
    assert caught.value.hint
    return f"{caught.value.message} | {caught.value.hint}"
