"""The training network is found by trying it."""

import os
import re
import signal

import pytest

from sshlaunch.node.prepare import interfaces
from tests.harness.cluster.processes import wait_until

WIRING = "echo $(hostname) $master_addr ${GLOO_SOCKET_IFNAME-unset} ${NCCL_SOCKET_IFNAME-unset}"


def wiring(lab, *words, **options):
    return sorted(lab.run("--rank-order", "hostfile", *words, "-c", WIRING, **options).lines)


def on(lab, name, script):
    lab.cluster.run(name, ["sh", "-ec", script], check=True)


def firewall(lab, name, *rules):
    chain = "; ".join(["type filter hook input priority 0", *rules])
    lab.cluster.run(name, ["nft", f"table inet test {{ chain in {{ {chain}; }}; }}"], check=True)


def test_a_bridge_with_one_address_everywhere_and_a_private_network_do_not_pass(lab):
    for name in lab.cluster.names:
        # A veth pair, like eth0.
        on(lab, name, "ip link add docker0 index 2000 type veth; ip link set docker0 up")
        on(lab, name, "ip addr add 172.17.0.1/16 dev docker0; ip link set veth0 up")
    lab.cluster.add_network("10.88.0.0/16", {"node1": "private0"})
    assert wiring(lab) == ["node1 10.77.0.11 eth0 eth0", "node2 10.77.0.11 eth0 eth0"]
    refused = lab.run("--network", "docker0", "hostname", status=125)
    assert "172.17.0.1" in refused.stderr


def test_the_shared_network_may_have_other_names_and_not_be_the_ssh_one(lab):
    lab.cluster.add_network("10.88.0.0/16", {"node1": "eno1", "node2": "enp5s0"})
    firewall(lab, "node1", "ip saddr 10.77.0.12 drop")
    assert wiring(lab) == ["node1 10.88.0.11 eno1 eno1", "node2 10.88.0.11 enp5s0 enp5s0"]


def test_the_faster_network_wins(lab):
    lab.cluster.add_network("10.88.0.0/16", {"node1": "fast0", "node2": "fast0"})
    (lab.folder / "speed").write_text("100000\n")
    for name in lab.cluster.names:
        on(lab, name, "mount --bind speed /sys/class/net/fast0/speed")
    assert wiring(lab)[1] == "node2 10.88.0.11 fast0 fast0"


def test_a_real_card_without_a_speed_beats_an_overlay(lab):
    lab.cluster.add_network("10.88.0.0/16", {"node1": "ens3", "node2": "ens3"})
    for name in lab.cluster.names:  # make ens3 look like a virtio card
        on(lab, name, "mount -t tmpfs none /sys/class/net/ens3/; mkdir /sys/class/net/ens3/device")
    assert wiring(lab)[1] == "node2 10.88.0.11 ens3 ens3"


def test_in_a_container_the_veth_beats_a_tunnel_that_was_there_before(lab):
    for name, own, other in [("node1", 11, 12), ("node2", 12, 11)]:
        on(lab, name, f"ip link add vx0 type vxlan id 1 remote 10.77.0.{other} dstport 4789")
        on(lab, name, f"ip addr add 10.99.0.{own}/16 dev vx0; ip link set vx0 up")
    assert wiring(lab, "-x", "GLOO_SOCKET_IFNAME=vx0")[1] == "node2 10.99.0.11 vx0 vx0"
    lab.cluster.add_network("10.88.0.0/16", {"node1": "net1", "node2": "net1"})
    assert wiring(lab, "-x", "NCCL_SOCKET_IFNAME=^eth")[1] == "node2 10.88.0.11 net1 ^eth"


# name: the kernel's kind, the speed that it reports, the links below it, and what we make of it
LINKS = {
    "eno1": ("", 1000, "", (1000, False)),
    "eno2": ("", 10000, "", (10000, False)),
    "virtio": ("", -1, "", (0, False)),
    "ib0.8001": ("ipoib", 200000, "", (200000, False)),
    "bond0": ("bond", 11000, "eno1 eno2", (11000, False)),
    "bond0.7": ("vlan", 11000, "bond0", (11000, False)),
    "br0": ("bridge", 10000, "eno1 veth1", (1000, False)),
    "br0.7": ("vlan", 10000, "br0", (1000, False)),
    "in-a-container": ("macvlan", 10000, "", (10000, False)),
    "veth1": ("veth", 10000, "", (0, True)),
    "on-a-veth": ("macvlan", 10000, "veth1", (0, True)),
    "docker0": ("bridge", 10000, "veth1", (0, True)),
    "tap0": ("tun", 10000, "", (0, True)),
    "flannel.1": ("vxlan", 1000, "eno1", (1000, True)),
    "wg0": ("wireguard", "", "", (0, True)),
}


def test_a_link_is_real_if_it_rests_on_a_card(tmp_path, monkeypatch):
    monkeypatch.setattr(interfaces, "SYSFS", str(tmp_path))
    for name, (_, speed, below, _) in LINKS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "speed").write_text(f"{speed}\n")
        for one in below.split():
            (tmp_path / name / f"lower_{one}").symlink_to(f"../{one}")
    kinds = {name: row[0] for name, row in LINKS.items()}
    found = {name: interfaces.describe_link(name, kinds) for name in LINKS}
    assert found == {name: row[-1] for name, row in LINKS.items()}


@pytest.fixture
def two_addresses(lab):
    """eno1 has 10.88.0.x first, and then 10.99.0.x. The nodes cannot use eth0 between them."""
    lab.cluster.add_network("10.88.0.0/16", {"node1": "eno1", "node2": "eno1"})
    on(lab, "node1", "ip addr add 10.99.0.11/16 dev eno1 label eno1:1")
    on(lab, "node2", "ip addr add 10.99.0.12/16 dev eno1 label eno1:1")
    firewall(lab, "node1", "ip saddr 10.77.0.12 reject")
    return lab


def test_only_the_first_address_of_an_interface_counts(two_addresses):
    lab = two_addresses
    assert wiring(lab)[1] == "node2 10.88.0.11 eno1 =eno1"
    firewall(lab, "node2", "ip daddr 10.88.0.12 tcp flags == syn reject with tcp reset")
    for words in [(), ("--network", "10.99.0.0/16"), ("--master-addr", "10.99.0.11")]:
        refused = lab.run("--rank-order", "hostfile", *words, "true", status=125)
        assert "node1: cannot reach node2 at 10.88.0.12" in refused.stderr
        assert "node2 also has 10.99.0.12 on eno1" in refused.stderr
    assert wiring(lab, "-x", "GLOO_SOCKET_IFNAME=eno1:1")[1].startswith("node2 10.99.0.11 eno1:1")


def test_a_chosen_address_that_training_cannot_use_is_warned_of(two_addresses):
    done = two_addresses.run("--network", "10.99.0.0/16", "true")
    assert "node2: gloo and NCCL will use 10.88.0.12, not 10.99.0.12" in done.stderr


def test_gloo_needs_every_interface_in_its_list(lab):
    def refusal(*words):
        return lab.run("-x", "GLOO_SOCKET_IFNAME=eth0,ib0", *words, "touch", "ran", status=125)

    assert "no address fits GLOO_SOCKET_IFNAME, which names 'ib0'" in refusal().stderr
    assert "which names 'ib0'" in refusal("--network", "eth0").stderr
    lab.cluster.add_network("10.88.0.0/16", {"node1": "ib0", "node2": "ib0"})
    assert wiring(lab, "-x", "GLOO_SOCKET_IFNAME=eth0,ib0")[1] == "node2 10.77.0.11 eth0,ib0 eth0"
    firewall(lab, "node2", "iifname ib0 tcp flags == syn reject")
    assert re.search(r"reach node2 at 10.88.0.12 port \d+: connection refused", refusal().stderr)
    assert not (lab.folder / "ran").exists()


def test_settings_of_the_user_and_the_site_are_tried_and_kept(lab):
    lab.cluster.add_network("10.88.0.0/16", {"node1": "ib0", "node2": "ib0"})
    assert wiring(lab, "--network", "10.88.0.0/16")[1] == "node2 10.88.0.11 ib0 ib0"
    assert wiring(lab, "--master-addr", "10.88.0.11")[1] == "node2 10.88.0.11 ib0 ib0"
    assert wiring(lab, "--master-addr", "node1")[0] == "node1 node1 eth0 eth0"
    assert wiring(lab, env={"NCCL_SOCKET_IFNAME": "^eth"})[1] == "node2 10.88.0.11 ib0 ^eth"
    assert (
        "no address fits GLOO" in lab.run("-x", "GLOO_SOCKET_IFNAME=x", "true", status=125).stderr
    )
    for name in lab.cluster.names:
        lab.cluster.path(name, "/etc/nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib\n")
    assert wiring(lab)[1] == "node2 10.88.0.11 ib0 unset"


@pytest.mark.parametrize("open_ports", ["22", "22, 29500"])
def test_a_firewall_is_refused_with_both_hosts_and_the_port(lab, open_ports):
    firewall(lab, "node1", f"tcp flags syn tcp dport != {{ {open_ports} }} ct state new drop")
    job = lab.run("--rank-order", "hostfile", "--master-port", "29500", "touch", "ran", status=125)
    port = re.search(r"node2: cannot reach node1 at 10.77.0.11 port (\d+)", job.stderr)[1]
    assert (port == "29500") == (open_ports == "22")
    assert not (lab.folder / "ran").exists()


def test_a_node_that_is_lost_while_others_dial_it_is_not_taken_for_a_firewall(lab):
    firewall(lab, "node1", "ip saddr 10.77.0.12 counter drop")
    job = lab.begin("--rank-order", "hostfile", "true")
    rules = lambda: lab.cluster.run("node1", ["nft", "list", "ruleset"]).stdout  # noqa: E731
    wait_until(lambda: "packets 0 " not in rules(), "node2 to dial")
    os.kill(*lab.cluster.pids_named("node1", "sshlaunch-agent"), signal.SIGKILL)
    job.finish(255)
    assert "node1: the connection closed" in job.stderr
    assert "firewall" not in job.stderr


def test_the_launchers_own_machine_needs_no_ssh_and_is_not_called_localhost(lab):
    lab.hosts = ["-w", "localhost,node2"]
    assert wiring(lab) == ["head 10.77.0.1 eth0 eth0", "node2 10.77.0.1 eth0 eth0"]


@pytest.mark.parametrize("master", ["10.77.0.11", "node3"])
def test_the_owner_of_the_master_address_is_rank_0(make_lab, master):
    job = make_lab(3).run("--nnodes", "2", "--master-addr", master, "true")
    assert f"rank 0 is on {'node3' if master == 'node3' else 'node1'}" in job.stderr


def test_two_jobs_at_once_get_two_ports(lab):
    jobs = [lab.begin("-c", "echo port $master_port; sleep 600") for _ in range(2)]
    assert len({job.until("] port", 2).lines[0] for job in jobs}) == 2
