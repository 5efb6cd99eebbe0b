"""The patches that change what a job does. Each docstring gives the reason.

Each public function gets the real object, and returns its replacement. `patches.py` says where.
"""

from __future__ import annotations

import _socket
import itertools
import os
import sys
import time

from . import reporter, torchrun, wiring
from .process import quietly, surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, MutableMapping

    from ..wire.status import Meeting

LEAVING_SECONDS = 1.0
STORE_ARGUMENTS = ("host_name", "port", "world_size", "is_master")
# accelerate's names for wiring.NAMES
FLAGS = ("num_processes", "num_machines", "machine_rank", "main_process_ip", "main_process_port")

_usual_defaults: dict[str, object] = {}
_given_flags: set[str] = set()
_accelerate_flags: Any = None  # once we have filled them in


# In any process.


def give_pdb_the_terminal(start_shell: Any) -> Any:
    """A rank has no terminal, so pdb would read an empty input and end the job."""
    made: list[Any] = []

    def note(shell: Any, completekey: object = None, stdin: Any = None, stdout: Any = None) -> None:
        is_usual = stdin in (None, sys.stdin) and stdout in (None, sys.stdout)
        made[:] = [shell] if is_usual and isinstance(shell, sys.modules["bdb"].Bdb) else []

    def adopt(_: object) -> None:
        shell = made.pop()
        from .debugger import connect

        connect(shell)

    return surround(start_shell, note, adopt)


def keep_store_private(start_store: Any) -> Any:
    """With --local, listen on loopback. torch's store has no login, and would listen everywhere."""

    def listen(options: dict[str, Any]) -> None:
        address = _socket.gethostbyname(options["host_name"])
        if address.startswith("127."):  # otherwise, the script has asked for another network
            listener = _socket.socket()
            try:
                listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
                listener.bind((address, options["port"]))
                options.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
            finally:
                listener.close()

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        options.update(zip(STORE_ARGUMENTS, arguments))
        if _is_local() and options.get("is_master") and not options.get("master_listen_fd"):
            quietly(listen, options)  # this fails if the process has a store on that port already
        first = [options.pop(name) for name in STORE_ARGUMENTS[: len(arguments)]]
        start_store(self, *first, *arguments[len(STORE_ARGUMENTS) :], **options)

    return __init__ if _is_local() or _is_warm_parent() else start_store


def keep_groups_apart(meet: Any) -> Any:
    """Give each new process group its own keys in the store, as a Hydra multirun needs.

    torchrun's store outlives a group, and the next group would hang on the old addresses in it.
    """
    rounds = itertools.count()

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        meetings = meet(url, rank, world_size, **options)
        is_everyone = url == "env://" and str(world_size) in ("-1", os.environ.get("WORLD_SIZE"))
        turn = _has_torchruns_store() and is_everyone and next(rounds)
        if not turn:
            return meetings
        with_prefix = sys.modules["torch.distributed"].PrefixStore
        return ((with_prefix(f"round{turn}", store), *rest) for store, *rest in meetings)

    return rendezvous


def wait_for_rank_0(meet: Any) -> Any:
    """torch sleeps up to a second between its tries, which is longer than a whole warm launch."""

    def wait(url: str, rank: int = -1, *_: Any, **__: Any) -> None:
        is_first = (rank if rank >= 0 else int(os.environ["RANK"])) == 0
        if reporter.is_fork and not is_first and not _has_torchruns_store():
            _wait_for_store(wiring.locate_store(url))

    return surround(meet, wait) if _is_warm_parent() else meet


# In torchrun.


def note_usual_default(declare: Any) -> Any:
    """Keep each flag's own default, for `leave_one_node_alone`."""

    def note(action: Any, dest: str, default: object = None, **_: Any) -> None:
        _usual_defaults[dest] = default

    return surround(declare, note)


def leave_one_node_alone(read_flag: Any) -> Any:
    """With our PET_* variables as its defaults, a one-node torchrun would wait for the others."""

    def restore(action: Any, parser: Any, flags: Any, value: Any, name: str) -> None:
        _given_flags.add(action.dest)
        ours = wiring.ours()
        is_alone = action.dest == "standalone" or (action.dest, value) == ("nnodes", "1")
        if is_alone and ours.get("nnodes", "1") != "1":
            kept = _given_flags | (set() if action.dest == "standalone" else {"nproc_per_node"})
            for dest in set(wiring.NAMES) - kept:
                if os.environ.get(f"PET_{dest.upper()}") == ours[dest]:
                    setattr(flags, dest, _usual_defaults[dest])

    return surround(read_flag, restore)


def fit_rendezvous(launch: Any) -> Any:
    """Give c10d our address: the hostname often resolves to 127.0.1.1 or the wrong network.

    With --warm, also wait for the store, as in `wait_for_rank_0`.
    """

    def fit(config: Any, *_: Any, **__: Any) -> None:
        ours = wiring.ours()
        if ours and config.rdzv_backend == "c10d" and (config.max_nodes > 1 or _is_local()):
            config.local_addr = config.local_addr or wiring.addresses()[int(ours["node_rank"])]
        if reporter.is_fork:
            store, is_static = wiring.locate(config.rdzv_endpoint), config.rdzv_backend == "static"
            if config.rdzv_configs.get("rank") if is_static else not store["is_here"]:
                _wait_for_store(store)

    return surround(launch, fit)


def know_own_addresses(is_this_machine: Any) -> Any:
    """c10d knows only the hostname's addresses, so no node would start the store."""

    def matches(host: str) -> Any:
        return (wiring.ours() and wiring.locate(f"{host}:0")["is_here"]) or is_this_machine(host)

    return matches


def keep_order(is_less: Any) -> Any:
    """c10d ranks the nodes by sorting them. Sort in our order, so that rank 0 is on our node 0."""

    def compare(one: Any, other: Any) -> Any:
        order = wiring.addresses() if wiring.ours() else []
        first, second = (
            order.index(n.addr) if n.addr in order else len(order) for n in (one, other)
        )
        return first < second if first != second else is_less(one, other)

    return compare


def add_restarts(start_worker: Any) -> Any:
    """Add our restarts to torchrun's, since a script may resume only if the count is above 0."""

    def add(handler: Any, args: Any, env: dict[str, str]) -> None:
        names = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS")
        count, most = (int(env[name]) for name in names)
        attempt, most_attempts = map(int, env.get("_SSHLAUNCH_RESTARTS", "0 0").split())
        counts = attempt * (most + 1) + count, most_attempts * (most + 1) + most
        env.update(zip(names, map(str, counts)))

    return surround(start_worker, add, unless=lambda: not torchrun.is_running)


def hide_exits(start_worker: Any) -> Any:
    """Keep a worker's failure, and any exit during a stop, from torchrun.

    torchrun would signal the other workers a second time, and cut their checkpoints short.
    """

    def hide(worker: Any) -> None:
        def poll() -> int | None:
            code = torchrun.poll(worker)
            is_hidden = torchrun.is_holding or (code and worker.pid in torchrun.reported)
            return None if is_hidden else code

        worker.poll = poll

    return surround(start_worker, after=hide, unless=lambda: not torchrun.is_running)


def let_store_leave_last(exit_barrier: Any) -> Any:
    """If the node with the store leaves first, the other nodes log a long error."""
    agents: list[Any] = []

    def wait(_: object) -> None:
        agent = agents.pop()
        group, store = agent._worker_group, agent._store
        if group.spec.rdzv_handler.get_backend() != "static":
            time.sleep(LEAVING_SECONDS / 10 * reporter.is_fork)  # any node may have the store
        elif group.group_rank:
            store.set(f"sshlaunch/left/{group.group_rank}", "")
        elif reporter.is_fork:  # a cold process exits slowly enough
            keys = [f"sshlaunch/left/{rank}" for rank in range(1, group.group_world_size)]
            deadline = time.monotonic() + LEAVING_SECONDS
            while keys and not store.check(keys) and time.monotonic() < deadline:
                time.sleep(0.001)

    return surround(exit_barrier, agents.append, wait)


def exit_at_once(launch: Any) -> Any:
    """Freeing torch takes half as long as a warm launch, and torchrun has nothing to save."""

    def leave(results: object) -> None:
        is_torchrun = sys.argv[0].endswith(("/torchrun", "/torch/distributed/run.py"))
        if reporter.is_fork and is_torchrun and results is not None:
            sys.stdout.flush()
            os._exit(0)

    return surround(launch, after=leave) if _is_warm_parent() else launch


def wake_at_once(clock: Any) -> Any:
    """torchrun looks at its workers every 0.1 s, which is a large part of a warm launch."""
    if not _is_warm_parent():
        return clock
    from ..warm.node.waits import WakingClock

    return WakingClock()


# In `accelerate launch`.


def add_nodes(parse_flags: Any) -> Any:
    """accelerate reads none of our variables, so each node would train by itself.

    Flags on its command line override our values. Our values override its config file, because that
    file is the same on all nodes, or was written for other machines.
    """

    def fill_in(flags: Any) -> None:
        global _accelerate_flags
        given = {name: getattr(flags, name) for name in FLAGS if getattr(flags, name) is not None}
        wiring.typed[:] = ["accelerate launch", *(f"--{name} {given[name]}" for name in given)]
        ours = wiring.ours()
        nnodes = given.get("num_machines", int(ours["nnodes"]))
        if ours["nnodes"] == "1" or nnodes == 1 or given.get("num_processes") == 1:
            return
        # Without --num_machines, --num_processes was written for one machine.
        each = given.get("num_processes", int(ours["nproc_per_node"]))
        vars(flags).update(
            machine_rank=int(ours["node_rank"]),
            main_process_ip=ours["master_addr"],
            main_process_port=int(ours["master_port"]),
        )
        vars(flags).update(given, num_machines=nnodes)
        if not {"num_machines", "num_processes"} <= given.keys():
            flags.num_processes = each * nnodes
        flags.gpu_ids = flags.gpu_ids or "all"
        if flags.deepspeed_multinode_launcher is None:  # the others log in to the nodes themselves
            flags.deepspeed_multinode_launcher = "standard"
            flags.nondefault = {*getattr(flags, "nondefault", ()), "deepspeed_multinode_launcher"}
        _accelerate_flags = flags
        _name_the_cpu(os.environ)

    return surround(parse_flags, after=fill_in)


def use_torchrun(prepare_one_process: Any) -> Any:
    """With one GPU or none, accelerate would start a process that joins no others."""

    def put_under_torchrun(prepared: tuple[list[str], dict[str, str]]) -> None:
        flags, (command, env) = _accelerate_flags, prepared
        if flags is None or flags.mpirun_hostfile:
            return
        _name_the_cpu(env)
        command[:] = [
            *(sys.executable, "-m", "torch.distributed.run", "--no_python"),
            f"--nproc_per_node={flags.num_processes // flags.num_machines}",
            f"--nnodes={flags.num_machines}",
            f"--node_rank={flags.machine_rank}",
            f"--master_addr={flags.main_process_ip}",
            f"--master_port={flags.main_process_port}",
            *("--", command[0], *(word.replace("$", "$$") for word in command[1:])),
        ]
        env["_SSHLAUNCH_TYPED"] = " ".join(wiring.typed)

    return surround(prepare_one_process, after=put_under_torchrun)


def _name_the_cpu(env: MutableMapping[str, str]) -> None:
    """Set ACCELERATE_USE_CPU if there is no GPU, or accelerate would not exchange gradients."""
    torch = sys.modules["torch"]
    if not getattr(torch, "accelerator", torch.cuda).device_count():
        env["ACCELERATE_USE_CPU"] = "true"


def _wait_for_store(store: Meeting) -> None:
    from ..warm.node.waits import wait_for_store

    wait_for_store(store["host"], store["port"])


def _is_local() -> bool:
    return "_SSHLAUNCH_LOOPBACK" in os.environ


def _is_warm_parent() -> bool:
    return "_SSHLAUNCH_PARENT" in os.environ


def _has_torchruns_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
