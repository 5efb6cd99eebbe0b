"""--image and the options that go with it."""

from dataclasses import replace

import pytest

from sshlaunch.spec.build import build_spec
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import Mount
from sshlaunch.spec.options.table import EXEC_OPTIONS, PUSH_OPTIONS, RUN_OPTIONS
from tests.unit.spec.helpers import job, refusal, spec

ALL = {"image": "a/b:1", "runtime": "podman", "mount": ["/data:ro"], "runtime_arg": ["--init"]}


def container_of(found):
    return found.image, found.runtime, found.mount, found.runtime_arg


@pytest.mark.parametrize(
    "image",
    ["ubuntu", "host:5000/a/b:1.0", f"a:1@sha256:{'0' * 64}", "docker://a/b", "~/my image.sif"],
)
def test_images(image):
    assert spec(image=image).image == image


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data", Mount("/data")),
        ("~/data:ro", Mount("~/data", None, True)),
        ("../big:/data/", Mount("../big", "/data")),
        ("/big:/data:rw", Mount("/big", "/data")),
    ],
)
def test_mounts(text, expected):
    assert spec(image="a", mount=text).mount == (expected,)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"image": "--privileged"}, "not an image's name"),
        ({"image": "docker://kim:hunter2@host/a"}, "holds a password"),
        ({"image": None, "mount": "/data"}, "add --image"),
        ({"mount": "/a:b"}, "cannot be a DEST"),
        ({"mount": "/a:/"}, "cannot be a DEST"),
        ({"mount": "type=bind,src=/a,dst=/b"}, "is not SRC[:DEST][:ro]"),
        ({"mount": ["/a:/b", "/c:/b"]}, "two mounts lead to /b"),
        ({"runtime_arg": "--env=A=hunter2"}, "-x NAME"),
        ({"runtime_arg": "-eA=hunter2"}, "-x NAME"),
        ({"runtime_arg": "--docker-password=hunter2"}, "looks like a secret"),
        ({"runtime_arg": "--name=mine"}, "names and removes"),
        ({"runtime_arg": "-it"}, "no terminal"),
        ({"runtime_arg": "--cap-add SYS_PTRACE"}, "--cap-add=VALUE"),
        ({"runtime_arg": "privileged"}, "not a flag"),
    ],
)
def test_refusals(options, said):
    text = refusal(spec, **{"image": "a", **options})
    assert said in text
    assert "hunter2" not in text


def test_a_record_keeps_them_and_an_older_one_has_none():
    stored = spec_to_json(spec(**ALL), values=False)
    assert container_of(spec_from_json(stored)) == container_of(spec(**ALL))
    older = {key: value for key, value in stored.items() if key not in ALL}
    assert container_of(spec_from_json(older)) == (None, None, (), ())


def test_none_overrules_a_job_file():
    found = job("{hosts: ash, command: x, image: a, mount: /data}", image="none")
    assert container_of(found) == (None, None, (), ())


@pytest.mark.parametrize("table", [RUN_OPTIONS, EXEC_OPTIONS], ids=["run", "exec"])
def test_in_takes_over_what_is_not_given(table):
    earlier = replace(spec(**ALL, python="/opt/python", setup="x"), in_job="abc")

    def within(table=table, **options):
        return build_spec({"in": "abc", "command": ["ls"], **options}, lambda _: earlier, table)

    assert container_of(within()) == container_of(earlier)
    assert container_of(within(mount="/x")) == ("a/b:1", "podman", (Mount("/x"),), ("--init",))
    outside = within(image="none")
    assert (outside.image, outside.mount, outside.python, outside.setup) == (None, (), None, None)
    assert within(PUSH_OPTIONS).image is None
