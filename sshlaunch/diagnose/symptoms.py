"""Well-known failures, recognised by their error messages, and their fixes."""

from __future__ import annotations

import re

NO_TORCH_HINT = (
    "name the Python that has it with --python, activate it with --setup, or list your packages in"
    " a file for --deps"
)
LOGIND = {
    "KillUserProcesses": (
        "logind would kill the job if its ssh session ended",
        "ask for KillUserProcesses=no, or your name in KillExcludeUsers, in logind.conf",
    ),
}

# The errors of a rank when another rank has gone. gloo's message may name an innocent host.
_OF_OTHERS = (
    r"DistNetworkError|DistStoreError|ncclRemoteError|NCCL communicator was aborted"
    r"|[Ww]atchdog caught collective operation timeout|gloo/transport/|gloo::IoException"
    r"|Gloo connectFullMesh|Connection closed by peer|RendezvousConnectionError"
)
# torch reports a rank's own faults with these same words, so they alone prove little.
_WRAPPERS = r"DistBackendError|NCCL error"
_OWN = (
    r"CUDA error: |CUDA out of memory|Cuda failure|Duplicate GPU detected|ncclUnhandledCudaError"
    r"|ncclInvalidUsage|ncclInvalidArgument|shared memory segment|/dev/shm/nccl"
)

_TIMEOUT = (
    r"[Ww]atchdog caught collective operation timeout|NCCL.*timed? ?out|Timed out waiting"
    r"|Timed out after .* waiting for clients|wait timeout after"
)

_HARDWARE = (
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|fallen off the bus|GPU is lost"
)

_HINTS = (
    (
        r"CUDA out of memory|OutOfMemoryError|CUDA error: out of memory"
        r"|Cuda failure.*out of memory|Failed to CUDA calloc",
        "the GPU ran out of memory: lower the batch size, or see who shares it (sshlaunch gpus)",
    ),
    (
        r"Duplicate GPU detected",
        "two ranks use one GPU: call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before"
        " the first collective, and start no more ranks than the node has GPUs",
    ),
    (
        r"illegal memory access|device-side assert|misaligned address|illegal instruction",
        "a GPU kernel of this rank failed, often on an index that is out of range. The error comes"
        " late: run it with -x CUDA_LAUNCH_BLOCKING=1 to see the line",
    ),
    (
        _HARDWARE,
        "the GPU may be faulty: run `sshlaunch check` on that host, and look for Xid in its dmesg",
    ),
    (
        r"invalid device ordinal",
        "the rank asks for a GPU that it does not see: use LOCAL_RANK, not RANK, as the device",
    ),
    (
        r"ModuleNotFoundError|No module named",
        "that node's Python lacks a module: install it there, or choose the environment with"
        " --python or --setup",
    ),
    (
        r"insufficient shared memory|No space left.*/dev/shm|/dev/shm.*No space left"
        r"|unable to (write to file|allocate shared memory)"
        r"|Bus error|SIGBUS|/dev/shm/nccl",
        "/dev/shm may be full: use fewer DataLoader workers, or enlarge it (--shm-size in Docker)",
    ),
    (
        r"ibv_modify_qp failed",
        "InfiniBand or RoCE could not connect. The usual cause is a NCCL_IB_GID_INDEX from another"
        " cluster or an old guide: unset it, here and in /etc/nccl.conf. NCCL 2.21 needs none",
    ),
    (
        _TIMEOUT,
        "a collective timed out, so some rank never reached it: run `sshlaunch stacks JOB` while"
        " the job hangs, and `sshlaunch check` for the network",
    ),
    (
        r"ncclRemoteError|ncclSystemError",
        "NCCL could not reach another rank: run `sshlaunch check`, or add -x NCCL_DEBUG=INFO",
    ),
    (r"BdbQuit", "you quit the debugger, or it had no input, which ends the job"),
    (
        r"You set `(devices|num_nodes)=\d+`.*does not match|`WORLD_SIZE`.*does not match",
        "give Lightning's Trainer the job's size: num_nodes, and as devices the ranks on each node",
    ),
    (
        r"conda: (command )?not found|Run 'conda init'|configured to use 'conda activate'",
        "a script's shell does not have conda. Activate it with --setup 'conda activate NAME'",
    ),
    (
        r"unrecognized arguments:.*--local.rank|required: --local.rank",
        "read the LOCAL_RANK variable: like torchrun, we pass no --local_rank",
    ),
)


_MISSING_RANK = (
    r"environment variable (RANK|WORLD_SIZE) expected|KeyError: '(LOCAL_)?(RANK|WORLD_SIZE)'"
)
_MISSING_VARIABLE = (
    r"environ\[.*\n(?: .*\n)*\s*KeyError: '(\w+)'"
    r"|\b([A-Za-z_]\w*): (?:unbound variable|parameter (?:null or )?not set)"
)


def is_communication_error(text: str) -> bool:
    """Judge by the last error in `text`, because a rank may have recovered from an earlier one."""
    causes = list(re.finditer(f"(?P<others>{_OF_OTHERS})|{_OWN}", text))
    return bool(causes[-1]["others"] if causes else re.search(_WRAPPERS, text))


def is_hardware_fault(text: str) -> bool:
    return re.search(_HARDWARE, text) is not None


def lacks_rank(text: str) -> bool:
    return re.search(_MISSING_RANK, text) is not None


def is_timeout(text: str) -> bool:
    return re.search(_TIMEOUT, text) is not None


def hint_for(text: str) -> str | None:
    if found := re.search(_MISSING_VARIABLE, re.sub(r"\[rank\d+\]: ", "", text)):
        name = found[1] or found[2]
        return f"{name} is not set on the node: send yours with -x {name}, or use -x {name}=VALUE"
    # A rank may have recovered from an earlier error, such as a batch that did not fit.
    causes = list(re.finditer(_OF_OTHERS, text)) if is_communication_error(text) else []
    last = text[text.rfind("\n", 0, causes[-1].start()) + 1 :] if causes else text
    hints = (hint for one in (last, text) for pattern, hint in _HINTS if re.search(pattern, one))
    return next(hints, None)
