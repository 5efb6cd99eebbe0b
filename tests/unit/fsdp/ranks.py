"""Gloo processes on loopback that run one function after another, since torch is slow to load."""

import multiprocessing
import os
import traceback
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, count, folders):
        self.count = count
        self.folders = folders
        self.workers = []

    def run(self, function, *arguments):
        """Each rank's result. A failure replaces the processes, which may be out of step."""
        if not self.workers:
            self.start()
        try:
            for _, pipe in self.workers:
                pipe.send((function, arguments))
            answers = [pipe.recv() for _, pipe in self.workers]
            assert all(ok for ok, _ in answers), "\n".join(text for ok, text in answers if not ok)
        except BaseException:
            self.close()
            raise
        return [result for _, result in answers]

    def start(self):
        context = multiprocessing.get_context("spawn")
        store = self.folders.mktemp("ranks") / "store"
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(rank, self.count, store, theirs))
            process.start()
            theirs.close()
            self.workers.append((process, ours))

    def close(self):
        while self.workers:
            process, pipe = self.workers.pop()
            process.kill()
            process.join()
            pipe.close()


def serve(rank, count, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=90), world_size=count, rank=rank
    )
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except Exception:
            pipe.send((False, f"rank {rank}: {traceback.format_exc()}"))
