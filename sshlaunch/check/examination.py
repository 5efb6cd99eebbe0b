"""The steps of a check: log in, ask each node, test the network, then run the all-reduce."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sshlaunch.check.findings.model import Cluster, Problem, Seen, Trial
from sshlaunch.check.trial import run_trial
from sshlaunch.check.visit import visit
from sshlaunch.coordinator.prepare.code import CodeCheck
from sshlaunch.coordinator.prepare.container import showing_pulls
from sshlaunch.coordinator.prepare.network import NetworkSearch, hold_port
from sshlaunch.coordinator.prepare.sync import Sync
from sshlaunch.hosts.dialers import dialer_for_launch
from sshlaunch.hosts.node import Context, Node, try_on_all
from sshlaunch.hosts.pool import Pool
from sshlaunch.hosts.session import allow_descriptors
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.jobs.local import check_before_launch
from sshlaunch.jobs.record import new_job_id
from sshlaunch.notice import Notice, Say, count
from sshlaunch.plan.differences import objections_to
from sshlaunch.plan.jobfolder import trial_folder
from sshlaunch.plan.model import Facts
from sshlaunch.plan.network import master_among, usable_interfaces
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import LaunchError, Refused, Unreachable

STEP_SECONDS = 120.0


async def examine(spec: JobSpec, say: Say) -> Cluster:
    """`spec.timeout` limits each step. What is wrong with a node is recorded, never raised."""
    limit = spec.timeout or STEP_SECONDS
    typed, spec = spec, _with_settings_by_host(spec)
    check_before_launch(spec)
    allow_descriptors(len(spec.hosts))
    cluster = Cluster([Seen(name) for name in _names(spec.hosts)], spec.nnodes, spec.gpu != "none")
    say(Notice("info", f"checking {count(len(spec.hosts), 'host')}"))
    code = await in_thread(lambda: CodeCheck(spec))
    nodes = await _look_around(spec, cluster, code, limit, say)
    # Any job will run Python, though the command of a check does not.
    surveyed = [
        (node.host, replace(seen.facts, uses_python=seen.could_run))
        for node, seen in nodes.items()
        if seen.facts
    ]
    found = list(objections_to(typed, surveyed))
    found = await in_thread(lambda: code.objections(surveyed)) + found
    cluster.objections = [
        Problem("error", one.text, one.hint, of_all=True)
        for one in found
        if one.check not in spec.allow
    ]
    # A node can run the all-reduce even if the job's folder is missing there.
    excused = set() if spec.sync else {"folder"}
    fit = {
        node.host: seen
        for node, seen in nodes.items()
        if seen.has_torch and seen.interface and set(seen.errors) <= excused
    }
    if cluster.network_error:
        cluster.trial = Trial(skipped="the nodes must first reach each other")
    elif not fit:
        cluster.trial = Trial(skipped="no node is ready for it")
    else:
        hosts = count(min(len(fit), spec.nnodes or len(fit)), "host")
        say(Notice("info", f"running an all-reduce on {hosts}"))
        if cluster.port_error:
            spec = replace(spec, master_port=None)
        spec = _unless_master_is_out(spec, list(nodes.values()), list(fit.values()))
        cluster.trial = await run_trial(spec, fit, limit)
    return cluster


def _with_settings_by_host(spec: JobSpec) -> JobSpec:
    """Copy the job's settings to each host, so that one node can drop a setting on its own."""
    hosts = tuple(
        replace(
            host,
            workdir=host.workdir or spec.workdir,
            python=host.python or spec.python,
            setup=host.setup or spec.setup,
        )
        for host in spec.hosts
    )
    return replace(spec, hosts=hosts, workdir=None, python=None, setup=None, warm=False)


def _names(hosts: Sequence[Host]) -> list[str]:
    """Name the hosts. Add the user and port where one machine acts as several nodes."""
    times = Counter(host.host for host in hosts)
    return [
        host.host
        if times[host.host] == 1
        else f"{host.user or ''}@{host.host}:{host.port or ''}".strip("@:")
        for host in hosts
    ]


async def _look_around(
    spec: JobSpec, cluster: Cluster, code: CodeCheck, limit: float, say: Say
) -> dict[Node, Seen]:
    job_id = new_job_id()
    sync = Sync(spec, say, job_id) if spec.sync else None
    if sync:
        await sync.read()
    context = Context(spec, dialer_for_launch(spec), epoch=[0, ""])
    pool = Pool(context, spec.hosts, job_id, 0, say)
    nodes = dict(zip(pool.nodes, cluster.nodes, strict=True))
    try:
        connected = await pool.take_the_rest()
        for node in nodes.keys() - connected:
            nodes[node].errors["login"] = node.problem or Unreachable("the login failed")
        copies = await sync.send_to(connected, trial_folder(spec, job_id)) if sync else {}
        links = sync.links if sync else []
        visits = [
            visit(spec, one, nodes[one], copies.get(one), links, code.request_for(one.host), limit)
            for one in connected
        ]
        with showing_pulls(spec, connected, say):
            await asyncio.gather(*visits)
        await _test_sharing(nodes)
        nodes = _master_first(spec, nodes)
        await _try_network(spec, nodes, cluster)
    finally:
        await pool.keep_only([])
        await context.dialer.close()
    return nodes


async def _test_sharing(nodes: dict[Node, Seen]) -> None:
    test = SharingTest()

    async def claim(node: Node) -> None:
        seen = nodes[node]
        if seen.facts and "folder" not in seen.errors:
            seen.sharer = await test.claim(node.agent, seen.facts.workdir, node.listed)

    await try_on_all(nodes if len(nodes) > 1 else (), claim)


def _master_first(spec: JobSpec, nodes: dict[Node, Seen]) -> dict[Node, Seen]:
    """Put rank 0 first: the owner of --master-addr, or else a node that did not answer."""
    if not spec.master_addr or spec.rank_order == "hostfile":
        return nodes
    known = {node: seen.facts for node, seen in nodes.items() if seen.facts}
    index = master_among(list(known.values()))
    owner = None if index is None else list(known)[index]
    order = sorted(nodes, key=lambda node: (node is not owner, node in known))
    return {node: nodes[node] for node in order}


def _unless_master_is_out(spec: JobSpec, everyone: list[Seen], chosen: list[Seen]) -> JobSpec:
    """Drop --master-addr if rank 0 is left out, because it would only cause a second error."""
    return spec if chosen[0] is everyone[0] else replace(spec, master_addr=None)


async def _try_network(spec: JobSpec, nodes: Mapping[Node, Seen], cluster: Cluster) -> None:
    facts = _with_an_address(spec, nodes)
    if not facts:
        return
    members = list(facts)
    for rank, node in enumerate(members):
        node.rank = rank
    spec = _unless_master_is_out(spec, list(nodes.values()), [nodes[node] for node in members])

    try:
        try:
            port = await hold_port(members[0], spec.master_port)
        except Refused as error:
            cluster.port_error = error
            port = await hold_port(members[0], None)
        search = NetworkSearch(spec, members, list(facts.values()))
        route = await search.find_route(port, every_pair=True)
    except LaunchError as error:
        cluster.network_error = error
        return
    for node, interface in zip(members, route.interfaces, strict=True):
        nodes[node].interface = interface


def _with_an_address(spec: JobSpec, nodes: Mapping[Node, Seen]) -> dict[Node, Facts]:
    """Give each node its likeliest interface. Skip nodes with none, which would end the search."""
    surveyed = {
        node: seen.facts
        for node, seen in nodes.items()
        if seen.facts and not {"login", "address"} & set(seen.errors)
    }
    one_machine = len({facts.machine for facts in surveyed.values()}) == 1
    for node, facts in surveyed.items():
        try:
            nodes[node].interface = usable_interfaces(
                node.name,
                replace(facts, preset_interfaces={}) if spec.local else facts,
                addr=node.host.addr,
                network=spec.network,
                one_machine=one_machine,
            )[0]
        except Refused as error:
            text = error.message.removeprefix(f"{node.name}: ")
            hint = f"{error.hint}; choose among those with --network"
            nodes[node].errors["address"] = Refused(text, hint)
    return {node: facts for node, facts in surveyed.items() if nodes[node].interface}
