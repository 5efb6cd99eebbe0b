"""Which variables a warm process has, and so must share with each launch that it serves."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Mapping

# These differ between launches or ranks, and are known to be read only after the imports. Any other
# variable may be read by an import's C code, which we cannot see.
READ_LATER = {
    *("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "NODE_RANK", "node_rank", "ROLE_NAME"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("NNODES", "nnodes", "NPROC_PER_NODE", "nproc_per_node", "FORCE_TORCHRUN"),
    *("MASTER_ADDR", "master_addr", "MASTER_PORT", "master_port"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("BASH_ENV", "SHLVL", "PWD", "OLDPWD", "_", "XDG_SESSION_ID"),
}
PREFIXES_READ_LATER = ("SSHLAUNCH_", "_SSHLAUNCH_", "SSH_", "PET_", "TORCHELASTIC_", "CUDA_MPS_")


def is_read_later(name: str) -> bool:
    return name in READ_LATER or name.startswith(PREFIXES_READ_LATER)


def for_parent(env: Mapping[str, str]) -> dict[str, str]:
    """Leave out what is read later, and the job's own folders on PATH and PYTHONPATH."""
    kept = {name: value for name, value in env.items() if not is_read_later(name)}
    for name in kept.keys() & {"PATH", "PYTHONPATH"}:
        entries = kept[name].split(":")
        kept[name] = ":".join(
            one for one in entries if not one.startswith(env["_SSHLAUNCH_SCRATCH"])
        )
    return kept


def differences(one: Mapping[str, object], other: Mapping[str, object]) -> list[str]:
    return sorted(name for name in {*one, *other} if one.get(name) != other.get(name))
