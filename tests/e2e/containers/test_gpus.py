"""The real runtimes are asked for simulated GPUs, through stand-ins for NVIDIA's toolkit."""

import json
import shutil
import signal

import pytest

from tests.harness.gpus import census, job_id
from tests.harness.nvidia import PROGRAMS, Gpus

SHOW = "echo ${CUDA_VISIBLE_DEVICES-unset} ${!GOT_*}"


@pytest.fixture
def gpus(site):
    """node1 has four, of which a colleague uses the first."""
    folder, hosts = site.cluster.bin("node1"), site.hosts
    gpus, site.hosts = Gpus(folder, 4), ["-w", "node1"]
    gpus.occupy(0)
    yield gpus
    site.hosts = hosts
    shutil.rmtree(folder / "simulated")
    for program in PROGRAMS:
        (folder / program).unlink()
    site.as_root("node1", "rm -rf /etc/cdi /tmp/asked-for")


def describe_to_podman(site, names):
    """In place of its device files, each GPU brings a variable."""
    devices = [
        {"name": name, "containerEdits": {"env": [f"GOT_{index}=1"]}}
        for index, name in enumerate(names)
    ]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    site.as_root("node1", 'mkdir -p /etc/cdi; echo "$1" > /etc/cdi/nvidia.json', json.dumps(spec))


def test_the_container_gets_the_leased_gpus_and_then_runs_the_setup(site, gpus):
    describe_to_podman(site, gpus.uuids)
    job = site.inside("--gpu", "num=2", "--setup", "echo once >> setups", "-c", SHOW)
    expected = {"docker": "0,1", "podman": "0,1 GOT_1 GOT_2", "apptainer": "1,2"}
    assert job.lines == [expected[site.runtime]]
    assert (site.folder / "setups").read_text() == "once\n"
    if site.runtime == "docker":
        asked = site.on("node1", "cat", "/tmp/asked-for")
        assert asked == f"NVIDIA_VISIBLE_DEVICES={','.join(gpus.uuids[1:3])}\n"
    dry = site.inside("--gpu", "num=2", "--dry-run", "-c", SHOW).stdout
    assert (" --nv " if site.runtime == "apptainer" else gpus.uuids[2]) in dry
    assert gpus.uuids[3] not in dry


def test_the_containers_own_nvidia_smi_has_the_last_word(site, gpus):
    if site.runtime == "apptainer":
        pytest.skip("it always shows all GPUs")
    describe_to_podman(site, gpus.uuids)
    words = ["--gpu", "num=2", "--mount=smi:/usr/bin/nvidia-smi", "--mount=/usr/local/sbin"]

    def answer_from(folder):
        site.write("smi", f'#!/bin/sh\nexec python3 {folder}/nvidia-smi "$@"')
        (site.folder / "smi").chmod(0o755)

    answer_from("/usr/local/sbin")  # all four, as with --privileged
    assert site.inside(*words, "-c", "echo $CUDA_VISIBLE_DEVICES").lines == ["1,2"]
    answer_from(Gpus(site.folder / "others", 2).folder)
    assert "was not given GPU 1,2" in site.inside(*words, "true", status=125).stderr


def test_a_process_in_the_container_counts_as_its_jobs(site, gpus):
    describe_to_podman(site, gpus.uuids)
    job = site.begin_inside("--gpu", "num=1", "-c", "echo $$ ready; sleep 600").until("ready")
    gpus.occupy(1, pid=int(job.lines[0].split()[0]))
    (process,) = census(site, "node1")[1]["processes"]
    assert process["job"] == job_id(job)
    job.send(signal.SIGINT).finish(130)
    assert census(site, "node1")[1]["lease"] is None


def test_with_gpu_none_it_gets_none(site, gpus):
    describe_to_podman(site, gpus.uuids)
    job = site.inside("--gpu", "none", "-c", SHOW)
    assert job.lines == ["unset"] and not site.cluster.path("node1", "/tmp/asked-for").exists()


def test_podman_with_an_older_toolkit_or_none(site, gpus):
    if site.runtime != "podman":
        pytest.skip("it is about Podman's list of devices")
    job = site.inside("--gpu", "num=1", "-c", SHOW, status=125)
    assert "podman cannot start" in job.stderr and "NVIDIA's Container Toolkit" in job.stderr
    describe_to_podman(site, "0123")
    assert site.inside("--gpu", "num=1", "-c", SHOW).lines == ["0 GOT_1"]
