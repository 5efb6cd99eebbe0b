"""The table rows about a node's limits, disks and clock."""

from __future__ import annotations

from statistics import median

from sshlaunch.check.findings.model import Cell, Cluster, Problem, Room, Seen, Topic, warning
from sshlaunch.spec.units import format_duration, format_size

MIB, GIB = 1 << 20, 1 << 30
SKEW_SECONDS = 1.0
NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "wekafs")


def _memlock(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.details:
        return None
    limit = node.details.memlock
    if limit is None:
        return Cell("unlimited")
    # Only RDMA pins much memory, so without it a distribution's usual 8 MiB will do.
    if limit >= (GIB if node.details.rdma_ports else MIB):
        return Cell(format_size(limit))
    text = f"a job may lock only {format_size(limit)} of memory, too little for RDMA"
    fix = (
        "ask for `* - memlock unlimited` in /etc/security/limits.conf,"
        " or start the container with --ulimit memlock=-1"
    )
    return Cell(format_size(limit), warning(text, fix))


def _shm(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.details:
        return None
    room = node.details.shm
    fix = "free or enlarge it; a container needs --shm-size=16g or --ipc=host"
    need = "DataLoader workers and NCCL need it"
    if not (room and room.writable):
        return Cell("unusable", warning(f"/dev/shm is missing or read-only; {need}", fix))
    problems = warning(f"/dev/shm has less than 1 GiB free; {need}", fix) if room.free < GIB else []
    return Cell("free", problems, size=room.free)


def _folder(node: Seen, cluster: Cluster) -> Cell | None:
    room = _job_room(node)
    if not (node.facts and node.details):
        return None
    if room is None or room.writable:
        return Cell(node.facts.workdir)
    text = f"{room.path} is read-only, so a job cannot save there"
    return Cell(f"{room.path} (read-only)", warning(text, "write elsewhere, or give --workdir"))


def _shared(node: Seen, cluster: Cluster) -> Cell | None:
    room, own = _job_room(node), _identity(node)
    identities = [identity for identity in map(_identity, cluster.nodes) if identity]
    if room is None or own is None or len(identities) < 2:
        return None
    sharers = identities.count(own)
    kind = f" ({room.kind})" if room.kind in NETWORK_FILE_SYSTEMS else ""
    if sharers > 1:
        return Cell(f"yes{kind}" if sharers == len(identities) else f"by {sharers} nodes{kind}")
    if len(set(identities)) == len(identities):
        return Cell("no: what a rank saves stays on its node")
    text = "its folder is not the one that other nodes share"
    return Cell("no", warning(text, "see whether the shared file system is mounted there"))


def _job_room(node: Seen) -> Room | None:
    return node.details.folder if node.details and "folder" not in node.errors else None


def _identity(node: Seen) -> tuple[int] | None:
    """The test of sharing cannot tell for a folder that is read-only."""
    room = _job_room(node)
    return (node.sharer,) if room and room.writable and node.sharer is not None else None


def _disk(node: Seen, cluster: Cluster) -> Cell | None:
    room = _job_room(node)
    if room is None:
        return None
    text = f"{room.path} has less than 1 GiB free"
    problems = warning(text, "make room, or give --workdir") if room.free < GIB else []
    return Cell("free in the folder", problems, size=room.free)


def _spool(node: Seen, cluster: Cluster) -> Cell | None:
    room = node.details.spool if node.details else None
    if room is None:
        return None
    base = room.path.rpartition("/")[0]
    problems: list[Problem] = []
    if room.free < 256 * MIB:
        text = f"{base} has less than 256 MiB free, so a job's output may be dropped"
        problems = warning(text, f"make room in {base}")
    return Cell(f"free in {base}", problems, size=room.free)


def _clock(node: Seen, cluster: Cluster) -> Cell | None:
    clocks = [one.clock for one in cluster.nodes if one.clock]
    if node.clock is None or len(clocks) < 2:
        return None
    # The launcher's clock only breaks ties: it is the nodes that must agree.
    middle = median([0.0, *(clock.ahead for clock in clocks)])
    usual = min(clocks, key=lambda clock: abs(clock.ahead - middle))
    skew = node.clock.ahead - usual.ahead
    if abs(skew) <= SKEW_SECONDS + node.clock.doubt + usual.doubt:
        return Cell("agrees with the others")
    how = f"{format_duration(round(abs(skew)))} {'ahead' if skew > 0 else 'behind'}"
    text = f"its clock is {how}, which misleads logs and the times of shared files"
    return Cell(how, warning(text, "ask for chrony or systemd-timesyncd there"))


MEMLOCK = Topic("memlock", _memlock)
SHM = Topic("/dev/shm", _shm)
FOLDER = Topic("folder", _folder)
SHARED = Topic("shared", _shared)
DISK = Topic("disk", _disk)
SPOOL = Topic("spool", _spool)
CLOCK = Topic("clock", _clock)
