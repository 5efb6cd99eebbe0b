"""The switch: bridges, cables and filters, in a network namespace with no way out."""

import ipaddress
import shutil
import subprocess

from tests.harness.cluster.files import PATH


def tool(name):
    return shutil.which(name, path=PATH)


def address_in(subnet, name):
    """The head is number 1 of every subnet, and the nodes count from 11."""
    number = 1 if name == "head" else 10 + int(name.removeprefix("node"))
    return str(ipaddress.ip_network(subnet)[number])


class Switch:
    def __init__(self, pids):
        self._pids = pids
        self._bridges = 0
        self._ports = {name: [] for name in pids}

    def add_network(self, subnet, interfaces):
        bridge = f"br{self._bridges}"
        lines = [f"link add {bridge} type bridge mcast_snooping 0", f"link set {bridge} up"]
        for name, interface in interfaces.items():
            port = f"{name}-{self._bridges}"
            self._ports[name].append(port)
            lines += [
                f"link add {port} type veth peer name {interface} netns {self._pids[name]}",
                f"link set {port} master {bridge} up",
            ]
        self._bridges += 1
        self._ip("switch", lines)

        addresses = {name: address_in(subnet, name) for name in interfaces}
        prefix = ipaddress.ip_network(subnet).prefixlen
        for name, interface in interfaces.items():
            assign = f"addr add {addresses[name]}/{prefix} dev {interface}"
            self._ip(name, [assign, f"link set {interface} up", "link set lo up"])
        return addresses

    def set_cables(self, name, state):
        self._ip("switch", [f"link set {port} {state}" for port in self._ports[name]])

    def is_forwarding(self, name):
        ports = self._run("switch", ["bridge", "link"], []).splitlines()
        ours = [line for line in ports if line.split()[1].split("@")[0] in self._ports[name]]
        return all("state forwarding" in line for line in ours)

    def drop_between(self, one, other):
        """ARP still passes, so that neither side gets so much as a "no route to host"."""
        ports = ", ".join(f'"{port}"' for port in self._ports[one] + self._ports[other])
        table = f"bridge {one}_{other}"
        rule = f"iifname {{ {ports} }} oifname {{ {ports} }} ether type != arp drop"
        lines = [
            f"add table {table}",
            f"add chain {table} cut {{ type filter hook forward priority 0; }}",
            f"add rule {table} cut {rule}",
        ]
        self._run("switch", ["nft", "-f", "-"], lines)

    def pass_between(self, one, other):
        table = f"bridge {one}_{other}"
        self._run("switch", ["nft", "-f", "-"], [f"add table {table}", f"delete table {table}"])

    def limit_rate(self, name, rate, incoming):
        place, device = ("switch", self._ports[name][0]) if incoming else (name, "eth0")
        how = f"tbf rate {rate} burst 256k latency 50ms" if rate else "pfifo"
        self._run(place, ["tc", "-batch", "-"], [f"qdisc replace dev {device} root {how}"])

    def _ip(self, name, lines):
        self._run(name, ["ip", "-batch", "-"], lines)

    def _run(self, name, argv, lines):
        done = subprocess.run(
            [tool("nsenter"), f"--target={self._pids[name]}", "--net", tool(argv[0]), *argv[1:]],
            input="".join(f"{line}\n" for line in lines),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{argv[0]} failed on {name}: {done.stderr}")
        return done.stdout
