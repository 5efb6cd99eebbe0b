"""Set-ups in which only Docker has trouble."""

import contextlib

from tests.e2e.containers.hosts import Site, is_installed
from tests.e2e.world.scripts import assert_silent
from tests.harness.cluster import Cluster
from tests.harness.launcher import require

# NFS turns root into nobody. An engine without these rights is kept out of a home in the same way.
LIKE_NFS = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]


def test_a_job_runs_in_a_home_that_the_engine_may_not_enter(images):
    require(is_installed("docker"), "docker, which `make test-containers` installs")
    with (
        Cluster(1, visible=[images]) as cluster,
        contextlib.closing(Site(cluster, "docker", "kim", images, LIKE_NFS)) as site,
    ):
        # The engine would make these with mode 600.
        site.as_root("node1", "mkdir -p /run/docker/libnetwork /run/containerd/s")
        site.equip()
        for name in ("head", "node1"):
            site.on(name, "sh", "-c", "cd; chmod 700 .; mkdir proj data; echo rows > data/set")
        words = ["--runtime-arg=--cap-drop=ALL", "--mount=~/data"]
        text = "cat /etc/marker ~/data/set; echo kept > model; echo > ~/cache"
        for sync in ([], ["--sync"]):
            assert_silent(job := site.inside(*words, *sync, "-c", text, cwd="/home/kim/proj"))
            assert job.lines == ["inside", "rows"]
        assert site.on("node1", "cat", "/home/kim/proj/model") == "kept\n"
        assert not cluster.path("node1", "/home/kim/cache").exists()
        moved = site.inside(words[0], "--mount=~/data:/data", "true", status=125)
        assert "Docker cannot mount /home/kim/data, since its engine may not enter" in moved.stderr
        site.until_all_gone()
