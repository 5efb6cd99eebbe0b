"""python -m benchmarks [--rounds N] [NAME...]. Needs root, and an otherwise idle machine."""

import argparse
import compileall
import sys
from pathlib import Path

import sshlaunch
from benchmarks import (
    deps,
    footprint,
    healing,
    latency,
    peers,
    queueing,
    sharing,
    speed,
    transfer,
    warm,
)
from tests.harness.cluster import unavailable_reason

ALL = [speed.start_64, speed.start_2, speed.output, speed.all_reduce, latency.far_away]
ALL += [warm.relaunch, warm.first_launch, warm.warm_start, warm.warm_idle, warm.call]
ALL += [footprint.scale, footprint.backlog, footprint.idle, footprint.tail, footprint.hook]
ALL += [healing.watching, healing.restart]
ALL += [transfer.copy_large, transfer.copy_small, transfer.copy_memory]
ALL += [sharing.upload_once, sharing.exchange, sharing.exchange_memory, sharing.many_outputs]
ALL += [queueing.queue, deps.deps]


def main() -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in ALL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*", help=", ".join(by_name))
    options = parser.parse_args()
    if unknown := set(options.names) - set(by_name):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if reason := unavailable_reason():
        sys.exit(reason)
    if any(
        by_name[name].__module__ in (one.__name__ for one in (speed, latency, warm, sharing))
        for name in options.names or by_name
    ):
        peers.install()
    compileall.compile_dir(Path(sshlaunch.__file__).parent, quiet=1)  # as an install would
    for name in options.names or by_name:
        print(f"{name}: {by_name[name].__doc__}", flush=True)
        by_name[name](options.rounds)


main()
