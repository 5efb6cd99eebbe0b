"""Clusters with real runtimes. One serves many tests, since filling it takes long."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.e2e.containers import image
from tests.e2e.containers.hosts import Site, is_installed
from tests.harness.cluster import Cluster
from tests.harness.cluster.fixtures import require_cluster
from tests.harness.launcher import require
from tests.harness.pythons import old_python

# Each runtime as people mostly have it, and Podman as root too, which then needs other flags.
KINDS = {
    "docker": ("docker", "kim"),
    "podman": ("podman", "kim"),
    "podman-as-root": ("podman", None),
    "apptainer": ("apptainer", "kim"),
}


@pytest.fixture(scope="session")
def images():
    """A folder that every user can read, with the images' root file systems."""
    require_cluster()
    folder = Path(tempfile.mkdtemp(prefix="images-")).resolve()
    folder.chmod(0o755)
    image.build(folder / "tiny")
    image.build(folder / "small", python=False)
    image.build(folder / "bare", programs=["cat"], python=False)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session", params=KINDS)
def shared_site(request, images):
    runtime, user = KINDS[request.param]
    require(is_installed(runtime), f"{runtime}, which `make test-containers` installs")
    with (
        Cluster(2, visible=[images, Path(old_python()).parents[1]]) as cluster,
        contextlib.closing(Site(cluster, runtime, user, images)) as site,
    ):
        site.equip()
        yield site


@pytest.fixture
def site(shared_site):
    """Two nodes with one runtime. Whatever a test does, no process or container may stay."""
    yield shared_site
    shared_site.reset()
