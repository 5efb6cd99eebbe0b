"""Connects nodes to each other for one copy, with a key that is made for that copy alone."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
from collections.abc import Collection, Mapping

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sshlaunch.hosts.connection import Connection
from sshlaunch.plan.model import Interface
from sshlaunch.plan.network import addresses_to_dial
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.wire.copy import MeetPeers, OpenRelay, Relay
from sshlaunch.wire.errors import LaunchError

MEETING_SECONDS = 10.0  # a node that takes longer goes without


def one_time_pem() -> str:
    """Return a key and its certificate. It holds at any time, since clocks may be wrong."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sshlaunch")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(1970, 1, 1),
        not_valid_after=datetime.datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    private = key.private_bytes(pem, form, serialization.NoEncryption())
    return (private + certificate.public_bytes(pem)).decode()


async def meet(
    spec: JobSpec,
    nodes: Mapping[int, tuple[Connection, Host]],
    needs: Mapping[int, Collection[int]],
) -> dict[int, set[int]]:
    """`needs` has the peers that each node is to read from. Return those that it has reached."""
    pem, servers = one_time_pem(), {peer for peers in needs.values() for peer in peers}
    relays: dict[int, Relay] = {}
    reached: dict[int, set[int]] = {number: set() for number in nodes}

    async def open_relay(number: int) -> None:
        request = OpenRelay(pem=pem, listens=number in servers, loopback_only=spec.local)
        relays[number] = await nodes[number][0].call(request)

    def addresses(peer: int, dialer: int) -> list[str]:
        interfaces = [Interface(**one) for one in relays[peer]["interfaces"]]
        is_here = relays[peer]["machine"] == relays[dialer]["machine"]
        return addresses_to_dial(interfaces, nodes[peer][1].addr, spec.network, is_here=is_here)

    async def dial(number: int) -> None:
        wanted = (peer for peer in needs.get(number, ()) if peer in relays and peer != number)
        peers = [(peer, addresses(peer, number), relays[peer]["port"]) for peer in wanted]
        reached[number] = {
            number,
            *(await nodes[number][0].call(MeetPeers(peers=peers)))["reached"],
        }

    async def try_in_time(step: asyncio.Future[None]) -> None:
        with contextlib.suppress(LaunchError, asyncio.TimeoutError):
            await asyncio.wait_for(step, MEETING_SECONDS)

    await asyncio.gather(*(try_in_time(asyncio.ensure_future(open_relay(one))) for one in nodes))
    await asyncio.gather(*(try_in_time(asyncio.ensure_future(dial(one))) for one in list(relays)))
    return reached
