"""The pure parts of running in an image. tests/e2e/containers has the real runtimes."""

import csv

import pytest

from sshlaunch.node.container import images, mounts, runtimes
from sshlaunch.node.container.mounts import Bind
from sshlaunch.node.container.runtimes import APPTAINER, DOCKER, PODMAN, Setting
from sshlaunch.plan.devices import renumbered
from sshlaunch.plan.model import Share
from sshlaunch.wire.errors import Refused

PLAIN = Setting("job", "/proj", [], uid=1000, gids=[100, 44])


@pytest.mark.parametrize(
    ("runtime", "expected"),
    [
        (DOCKER, '--gpus "device=GPU-a,GPU-b"'),
        (PODMAN, "--device=nvidia.com/gpu=GPU-a --device=nvidia.com/gpu=GPU-b"),
        (APPTAINER, "--nv"),
    ],
)
def test_only_leased_gpus_are_asked_for(runtime, expected):
    setting = PLAIN._replace(gpus=[(2, "GPU-a"), (3, "GPU-b")])
    assert " ".join(runtimes.run_words(runtime, setting, "name")).endswith(expected)
    assert expected.split()[0] not in runtimes.run_words(runtime, PLAIN, "name")


def test_gpus_get_the_containers_numbers():
    visible = "CUDA_VISIBLE_DEVICES"
    share = Share(2, {visible: "2,5", "OTHER": "2"}, rank_env=({visible: "5"}, {visible: "GPU-a"}))
    inside = renumbered(share, {"2": "0", "5": "1"})
    assert inside.env == {visible: "0,1", "OTHER": "2"}
    assert inside.rank_env == ({visible: "1"}, {visible: "GPU-a"})


def test_any_path_stays_one_field_of_one_word():
    path = '/a b,ro,"{uid}"'
    words = runtimes.run_words(DOCKER, PLAIN._replace(folder=path, binds=[Bind(path, path)]), "n")
    assert f"--workdir={path}" in words
    (fields,) = csv.reader([words[-1].removeprefix("--mount=")])
    assert fields == ["type=bind", f"src={path}", f"dst={path}"]


def test_each_fallback_is_tried_once():
    said = "error setting rlimit type 8: operation not permitted"
    modest = runtimes.fall_back(DOCKER, said)
    assert not [word for word in runtimes.run_words(modest, PLAIN, "n") if "memlock" in word]
    assert runtimes.fall_back(modest, said) is None
    assert runtimes.fall_back(DOCKER, "no such flag") is None


@pytest.mark.parametrize(
    ("name", "full"),
    [
        ("python:3.12", "docker.io/library/python:3.12"),
        ("pytorch/pytorch", "docker.io/pytorch/pytorch"),
        ("nvcr.io/nvidia/pytorch:1", "nvcr.io/nvidia/pytorch:1"),
        ("localhost/mine", "localhost/mine"),
        ("box:5000/mine", "box:5000/mine"),
    ],
)
def test_a_short_name_means_docker_hub(name, full):
    assert images.with_registry(name) == full


def test_a_complaint_has_the_cause_and_not_the_help_after_it():
    said = "\x1b[31mError: unknown flag: --x\x1b[0m\n\nOptions for exec:\n nvidia-container\n"
    refusal = images.complaint("it cannot start:", said, "ours")
    assert refusal.message == "it cannot start:\n  Error: unknown flag: --x"
    assert refusal.hint == "ours"


def test_progress_counts_layers():
    said = "a: Already exists\nb: Pulling fs layer\nc: Pulling fs layer\nb: Pull complete\n"
    assert images.describe_progress(said) == "2 of 3 layers"


@pytest.mark.parametrize(("target", "cause"), [("/", "hide the image"), ("/proj", "job's folder")])
def test_a_mount_may_not_hide_what_the_job_needs(tmp_path, target, cause):
    with pytest.raises(Refused, match=cause):
        mounts.asked_for([(str(tmp_path), target, False)], "/proj", "/proj")


def test_the_real_home_stays_out_unless_it_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", real := str(tmp_path))
    binds = [Bind(f"{real}/data", f"{real}/data")]
    home = mounts.add_home(binds, "an/image", "/spare")["HOME"]
    assert home.startswith(f"{real}/.local/share/sshlaunch/homes/an-image")
    assert Bind(f"{real}/data", f"{home}/data") in binds
    variables = mounts.add_home([Bind(real, real)], "an/image", "/spare")
    assert variables == {"HOME": real, "PYTHONUSERBASE": f"{home}/.local"}


def test_only_plain_words_of_shell_text_are_taken_for_paths():
    text = "ls '/a b' /c/$X /d/*.bin >/e; true"
    assert mounts.literal_words(text) == ["ls", "/a b", "/e", "true"]
    assert mounts.literal_words("echo it's /a") == []


def test_docker_from_a_snap_is_refused(tmp_path):
    (tmp_path / "snap").touch(0o755)
    (tmp_path / "docker").symlink_to("snap")
    with pytest.raises(Refused, match="Docker from a snap"):
        images.find_image("ubuntu", None, {"PATH": str(tmp_path)}, "/", False)
