"""Start multi-node PyTorch training on machines that have only sshd.

    spec = sshlaunch.make_spec(hostfile="hosts", command=["train.py"])
    job = await sshlaunch.launch(spec)
    async for line in job.lines():
        print(line.host, line.text)
    result = await job.wait()

    losses = sshlaunch.call(train, config, hostfile="hosts", sync=True)

The names are imported on first use, so that `sshlaunch.fsdp` and `--help` stay light.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sshlaunch.api import (
        BlockingJob,
        Job,
        JobSpec,
        LaunchError,
        Line,
        RankError,
        Result,
        call,
        find,
        find_blocking,
        launch,
        launch_blocking,
        make_spec,
        submit,
        submit_blocking,
    )

__all__ = [
    "BlockingJob",
    "Job",
    "JobSpec",
    "LaunchError",
    "Line",
    "RankError",
    "Result",
    "call",
    "find",
    "find_blocking",
    "launch",
    "launch_blocking",
    "make_spec",
    "submit",
    "submit_blocking",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'sshlaunch' has no attribute {name!r}")
    from sshlaunch import api

    return getattr(api, name)
