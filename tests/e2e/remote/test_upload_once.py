"""A large payload leaves the launcher once, and the nodes pass it on."""

import os
import socket
import ssl

import pytest

from sshlaunch.hosts.relay import one_time_pem
from sshlaunch.node.copy.relay import Relay
from sshlaunch.wire.copy import MeetPeers, OpenRelay, Wanted
from sshlaunch.wire.errors import Refused
from tests.harness.cluster.processes import wait_until
from tests.harness.files import MIB, Project, tree

SIZE = 24 * MIB


@pytest.fixture
def project(make_lab):
    project = Project(make_lab(4))
    (project.folder / "model").write_bytes(os.urandom(SIZE))
    project.write({f"small/{n}": str(n) for n in range(50)})
    return project


def push(project):
    return project.lab.start("push", *project.lab.hosts, "/tmp/proj", "/tmp/")


def has_all(project, name):
    there = project.lab.cluster.path(name, "/tmp/proj")
    return (there / "model").exists() and tree(there).items() >= tree(project.folder).items()


def test_push_and_sync_upload_once(project):
    cluster = project.lab.cluster
    push(project).finish(0)
    assert all(has_all(project, name) for name in cluster.names)
    assert SIZE < cluster.bytes_sent("head") < 1.2 * SIZE
    job = project.run("true")
    assert all(tree(project.copy_on(name, job)) == tree(project.folder) for name in cluster.names)
    assert cluster.bytes_sent("head") < 2.4 * SIZE
    project.lab.assert_nothing_left()


def test_a_node_that_reaches_no_other_gets_it_from_the_launcher(project):
    cluster = project.lab.cluster
    for other in cluster.names[1:]:
        cluster.cut_between("node1", other)
    push(project).finish(0)
    assert all(has_all(project, name) for name in cluster.names)
    assert cluster.bytes_sent("head") < 2.3 * SIZE


@pytest.mark.slow
def test_a_slow_node_does_not_hold_the_others_up(project):
    cluster = project.lab.cluster
    cluster.limit_rate("node1", "1mbit", incoming=True)
    job = push(project)
    wait_until(lambda: all(has_all(project, one) for one in cluster.names[1:]), "the fast nodes")
    assert not has_all(project, "node1")
    cluster.limit_rate("node1", None, incoming=True)
    job.finish(0)
    assert has_all(project, "node1")


@pytest.mark.slow
def test_a_lost_node_does_not_stop_the_others(project):
    cluster = project.lab.cluster
    cluster.limit_rate("head", "50mbit")
    job = push(project)
    wait_until(lambda: cluster.bytes_sent("head") > SIZE / 3, "a third of the upload")
    cluster.cut("node2")
    others = [name for name in cluster.names if name != "node2"]
    wait_until(lambda: all(has_all(project, name) for name in others), "the other nodes")
    assert cluster.bytes_sent("head") < 1.8 * SIZE
    assert "node2" in job.finish(255).stderr


def test_a_node_serves_only_what_was_offered_to_its_peers_during_the_copy(tmp_path):
    def relay(pem):
        return Relay(OpenRelay(pem=pem, listens=True, loopback_only=True))

    def read(reader, name):
        batches = reader.batches(0, str(tmp_path), [Wanted(name, 4, 0)])
        return b"".join(one["data"] for one in batches)

    for name in ("offered", "private"):
        (tmp_path / name).write_text("text")
        os.utime(tmp_path / name, ns=(0, 0))
    pem = one_time_pem()
    server, peer, of_another_copy = relay(pem), relay(pem), relay(one_time_pem())
    server.offered[str(tmp_path)] = {"offered"}
    port = server.facts()["port"]
    meeting = MeetPeers(peers=[(0, ["127.0.0.1"], port)])
    assert of_another_copy.meet(meeting)["reached"] == []

    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
    without_key = trusting.wrap_socket(socket.create_connection(("127.0.0.1", port)))
    with without_key, pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
        without_key.recv(1)

    assert peer.meet(meeting)["reached"] == [0]
    assert read(peer, "offered") == b"text"
    with pytest.raises(Refused, match="not offered"):
        read(peer, "private")
    server.close()
    with pytest.raises(Refused):
        read(peer, "offered")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    peer.close()
    of_another_copy.close()
