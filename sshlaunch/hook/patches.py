"""The table of all that the hook replaces in other packages."""

from __future__ import annotations

import sys

from . import repairs, reporter, torchrun, training, workers
from .process import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

C10D = "torch.distributed.distributed_c10d"
FLAGS = "torch.distributed.argparse_util"
LAUNCHER = "torch.distributed.launcher.api"
WORKERS = "torch.distributed.elastic.multiprocessing.api"
C10D_STORE = "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend"
C10D_NODES = "torch.distributed.elastic.rendezvous.dynamic_rendezvous"

REPORTS = "naming the rank that has failed"
TOGETHER = "the check that the nodes train together"
WIRING = "wiring a launcher that a script starts"
PROGRESS = "seeing the job's progress"

# The module, a name in it, the feature that needs the patch, and a function that gets the real
# object and returns its replacement. A name with a colon is in another module, which this one
# loads. Of two rows for one name, the earlier runs first.
TABLE: list[tuple[str, str, str, Callable[[Any], Any]]] = [
    # These only observe.
    ("torch.cuda", "_lazy_call", "the check for busy GPUs", workers.watch_cuda),
    ("torch.cuda.graphs", "CUDAGraph.replay", PROGRESS, training.count_replays),
    ("torch.compiler", "is_dynamo_compiling", "torch.compile", training.watch_compiler),
    ("torch.optim.optimizer", "register_optimizer_step_post_hook", TOGETHER, training.count_steps),
    ("torch.multiprocessing.spawn", "_wrap", REPORTS, workers.watch_spawned),
    ("torch.utils.data._utils.worker", "_worker_loop", "DataLoader stacks", workers.watch_loader),
    (C10D, "rendezvous", TOGETHER, workers.watch_rendezvous),
    (C10D, "init_process_group", TOGETHER, workers.watch_meeting),
    (C10D, "_update_default_pg", PROGRESS, workers.watch_default_group),
    (C10D, "destroy_process_group", REPORTS, workers.watch_teardown),
    (C10D, "barrier", TOGETHER, training.count_barriers),
    (C10D, "_check_single_tensor", TOGETHER, training.watch_first_exchange),
    (C10D, "_check_tensor_list", TOGETHER, training.watch_first_exchange),
    (FLAGS, "env.__call__", TOGETHER, torchrun.watch_flag),
    (FLAGS, "check_env.__call__", TOGETHER, torchrun.watch_flag),
    (FLAGS, "argparse:ArgumentParser.error", REPORTS, torchrun.watch_refusal),
    (LAUNCHER, "launch_agent", REPORTS, torchrun.watch_launch),
    (LAUNCHER, "LocalElasticAgent._start_workers", TOGETHER, workers.watch_meeting),
    (WORKERS, "SubprocessHandler._popen", REPORTS, torchrun.watch_workers),
    # These change what the job does. Each gives its reason.
    ("cmd", "Cmd.__init__", "pdb", repairs.give_pdb_the_terminal),
    ("torch.distributed.rendezvous", "TCPStore.__init__", "--local", repairs.keep_store_private),
    (C10D, "rendezvous", "a second process group", repairs.keep_groups_apart),
    (C10D, "rendezvous", "--warm", repairs.wait_for_rank_0),
    (FLAGS, "env.__init__", WIRING, repairs.note_usual_default),
    (FLAGS, "env.__call__", WIRING, repairs.leave_one_node_alone),
    (FLAGS, "check_env.__call__", WIRING, repairs.leave_one_node_alone),
    (LAUNCHER, "launch_agent", WIRING, repairs.fit_rendezvous),
    (LAUNCHER, "launch_agent", "--warm", repairs.exit_at_once),
    (LAUNCHER, "LocalElasticAgent._exit_barrier", "a quiet exit", repairs.let_store_leave_last),
    ("torch.distributed.elastic.agent.server.api", "time", "--warm", repairs.wake_at_once),
    (WORKERS, "SubprocessHandler._popen", "the count of restarts", repairs.add_restarts),
    (WORKERS, "SubprocessHandler._popen", "--grace", repairs.hide_exits),
    (C10D_STORE, "_matches_machine_hostname", WIRING, repairs.know_own_addresses),
    (C10D_NODES, "_NodeDesc.__lt__", WIRING, repairs.keep_order),
    ("accelerate.commands.utils", "CustomArgumentParser.parse_args", WIRING, repairs.add_nodes),
    ("accelerate.utils.launch", "prepare_simple_launcher_cmd_env", WIRING, repairs.use_torchrun),
]

waiting = {row[0] for row in TABLE}  # the modules that have not been imported yet


def apply(module: ModuleType) -> None:
    """Apply each of the module's rows by itself, so that one missing name costs only its row."""
    waiting.discard(module.__name__)
    for _, name, feature, replace in (row for row in TABLE[::-1] if row[0] == module.__name__):
        try:
            other, _, path = name.rpartition(":")
            *owners, leaf = path.split(".")
            owner = sys.modules[other] if other else module
            for part in owners:
                owner = getattr(owner, part)
            setattr(owner, leaf, replace(getattr(owner, leaf)))
        except Exception:
            if "." in module.__name__:  # a project may have a `cmd` of its own
                text = f"the hook cannot patch {module.__name__}.{name}, which is for {feature}"
                quietly(reporter.note, text)
