"""Finding a runtime, and getting the image to the nodes."""

import os
import signal

import pytest

from tests.e2e.containers.hosts import REGISTRY
from tests.e2e.world.scripts import assert_silent

LOOK = ("cat", "/etc/marker")


def test_a_missing_image_is_pulled_once_and_a_failed_pull_is_refused(site):
    tree = site.images / "small"
    with site.registry("node1", tree, "one:1") as name, site.registry("node2", tree, "one:1"):
        assert "is not there yet" in site.run("--image", name, "--dry-run", *LOOK).stderr
        job = site.run("--image", name, *LOOK)
        assert job.lines == ["inside"] * 2 and f": pulling {name}" in job.stderr
        assert_silent(job)
        job = site.run("--image", f"{REGISTRY}/one:typo", *LOOK, status=125)
        assert f"{site.runtime} cannot pull" in job.stderr and "manifest unknown" in job.stderr
    assert "pulling" not in site.run("--image", name, *LOOK).stderr
    assert "refused" in site.run("--image", f"{REGISTRY}/two:1", *LOOK, status=125).stderr


def test_a_stalled_pull_is_shown_and_ctrl_c_ends_it(site):
    with site.registry("node1", site.images / "small", "four:1") as name:
        (server,) = site.cluster.pids_named("node1", "docker-registry")
        os.kill(server, signal.SIGSTOP)
        job = site.begin("--include", "node1", "--image", name, *LOOK)
        job.until("node1: pulling for").send(signal.SIGINT).finish(130)
        site.until_all_gone()


def test_one_tag_that_is_two_images_is_refused(site):
    with (
        site.registry("node1", site.images / "small", "three:1") as name,
        site.registry("node2", site.images / "bare", "three:1"),
    ):
        job = site.run("--image", name, "--rank-order", "hostfile", *LOOK, status=125)
        assert "warning" not in site.run("--image", name, "--allow=other-image", *LOOK).stderr
    assert f"error: the image {name} differs between node1 and node2" in job.stderr


def test_a_runtime_that_is_not_there_is_refused(site):
    other = "podman" if site.runtime == "docker" else "docker"
    job = site.run("--image", f"{REGISTRY}/one:1", "--runtime", other, *LOOK, status=125)
    assert f"node[1-2]: the image needs {other}, which was not found" in job.stderr
    link = site.cluster.bin("node2") / site.runtime
    link.rename(link.with_name("hidden"))
    try:
        job = site.run("--include", "node2", "--image", f"{REGISTRY}/one:1", *LOOK, status=125)
    finally:
        link.with_name("hidden").rename(link)
    assert "node2: found no container runtime" in job.stderr


def test_a_user_outside_dockers_group_is_told_so_or_gets_another_runtime(site):
    if site.runtime != "docker":
        pytest.skip("it is about Docker's socket")
    site.cluster.add_user("lee")
    job = site.inside(*LOOK, user="lee", status=125)
    assert "permission denied" in job.stderr and "the group `docker`" in job.stderr
    site.add_apptainer("node1")
    try:
        with site.registry("node1", site.images / "small", "one:1") as name:
            job = site.run("--include", "node1", "--image", name, *LOOK, user="lee")
    finally:
        (site.cluster.bin("node1") / "apptainer").unlink()
    assert job.lines == ["inside"] and "with apptainer" in job.stderr


def test_a_sif_file(site):
    if site.runtime != "apptainer":
        pytest.skip("only Apptainer runs files")
    assert "job.sif does not exist" in site.run("--image", "job.sif", *LOOK, status=125).stderr
    first = site.call("submit", *site.hosts, "true").stdout.strip()
    site.call("submit", *site.hosts, "--after", first, "--dry-run", "--image", "job.sif", *LOOK)
    site.call("wait", first)
    site.on("node1", "apptainer", "build", "job.sif", site.images / "small")
    site.run("--image", "job.sif", "--sync", "--dry-run", *LOOK)
    assert_silent(job := site.run("--image", "job.sif", *LOOK))
    assert job.lines == ["inside"] * 2
