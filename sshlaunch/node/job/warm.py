"""What an agent tells this node's warm processes about its job."""

from __future__ import annotations

import marshal
import os
import socket

from ..paths import JobFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire import messages


def point_to_holder(folder: JobFolder, warm: messages.Warm) -> None:
    """Write the holder's path and the preloads beside sitecustomize, for the job's Pythons."""
    folder.keep("scratch/hook/warm", os.fsencode("\n".join([warm["holder"], *warm["preload"]])))


def import_ahead(warm: messages.Warm, env: dict[str, str], workdir: str) -> None:
    """After a job that did not use torch, have the holder import it anyway, for the next job."""
    if not {"LANG", "LC_ALL", "LC_CTYPE"} & env.keys():
        # Set this variable and the next as torchrun's workers would have them.
        env = {**env, "LC_CTYPE": "C.UTF-8"}
    if env.get("nproc_per_node", "1") != "1":
        env = {"OMP_NUM_THREADS": "1", **env}
    request = {"python": warm["python"], "options": [], "env": env, "preload": warm["preload"]}
    data = marshal.dumps({**request, "folder": workdir, "first": [workdir], "is_ahead": True}, 2)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(0.5)
        try:
            if warm["python"]:
                connection.connect(f"{warm['holder']}/socket")
                connection.sendall(len(data).to_bytes(4, "big") + data)
                connection.recv(1)  # stay until the holder has inspected this process
        except OSError:
            return
