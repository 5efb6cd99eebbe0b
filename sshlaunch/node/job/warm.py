"""What an agent tells this node's warm processes about its job."""

from __future__ import annotations

import os

from ...wire import local
from ...wire.errors import LaunchError
from ...wire.job import Warm
from ...wire.local import BlockingLink
from ...wire.warm import ImportAhead
from ..paths import AttemptFolder


def point_to_server(folder: AttemptFolder, warm: Warm) -> None:
    """Write the warm server's path and the preloads beside sitecustomize, for the job's Pythons."""
    folder.keep(
        "scratch/hook/warm", os.fsencode("\n".join([warm["warm_server"], *warm["preload"]]))
    )


def import_ahead(warm: Warm, env: dict[str, str], workdir: str) -> None:
    """After a job that did not use torch, have the warm server import it for the next job."""
    if not {"LANG", "LC_ALL", "LC_CTYPE"} & env.keys():
        # Set this variable and the next as torchrun's workers would have them.
        env = {**env, "LC_CTYPE": "C.UTF-8"}
    if env.get("nproc_per_node", "1") != "1":
        env = {"OMP_NUM_THREADS": "1", **env}
    request = {"python": warm["python"], "options": [], "env": env, "preload": warm["preload"]}
    needs = {**request, "folder": workdir, "first": [workdir]}
    try:
        if warm["python"]:
            with BlockingLink(local.connect(f"{warm['warm_server']}/socket"), 0.5) as warm_server:
                warm_server.call(
                    ImportAhead(needs=needs)
                )  # the warm server inspects this process meanwhile
    except (OSError, LaunchError):
        return
