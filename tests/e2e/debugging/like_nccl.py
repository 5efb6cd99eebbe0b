"""A process group that fails as NCCL does, for CPUs. A job imports it, and asks for "like_nccl".

It follows torch's ProcessGroupNCCL.cpp, and carries the data over gloo:

- A collective only joins a queue, like a CUDA stream, and returns. The rank waits in `item`.
- A peer's death is not noticed. The collective just never completes.
- A watchdog thread reports a timeout or a CUDA fault, sleeps, and throws. Nothing catches that, so
  the C++ runtime prints it on a `what():` line and aborts the process.
- The teardown waits for the queue, and then for the other ranks' teardown.
- After `record()`, it has a flight recorder of its own, in place of gloo's.
- Sends and collectives are numbered apart, but share the recorder's counts, which can thus fall.
- Each send or receive of a batch is recorded as "scheduled" for ever. One more entry, "coalesced",
  has the state of the batch.
"""

import contextlib
import json
import os
import threading
import time

import torch
import torch.distributed as dist

TIMEOUT = float(os.environ.get("LIKE_NCCL_TIMEOUT", "600"))
SLEEP_BEFORE_ABORT = 0.5
FRAMES = "".join(
    f"frame #{number}: <unknown function> + 0x{number * 4099:x} (0x7f{number:010x} in"
    " /venv/lib/python3.11/site-packages/torch/lib/libtorch_cuda.so)\n"
    for number in range(18)
)

is_network_broken = False
cuda_fault = None  # the text of an asynchronous CUDA error
entry_reads = 0  # each would query CUDA events
_numbers = {"collective_seq_id": 0, "p2p_seq_id": 0}
_counts = {"enqueued": -1, "started": -1, "completed": -1}
_entries = []
_queue = []  # sequence number, start time, whether it is done, and its entry


def _wait_for_the_queue():
    while _queue:
        time.sleep(0.005)


def item(tensor, read=torch.Tensor.item):
    _wait_for_the_queue()
    return read(tensor)


def record():
    def dump(with_entries):
        global entry_reads
        entry_reads += with_entries
        group = {f"last_{stage}_collective": str(number) for stage, number in _counts.items()}
        return json.dumps(
            {
                "pg_config": {"0": {"name": "0", "desc": "default_pg"}},
                "pg_status": {"0": group} if _entries else {},
                **({"entries": _entries} if with_entries and _entries else {}),
            }
        ).encode()

    del torch._C._distributed_c10d._dump_fr_trace_json
    torch._C._distributed_c10d._dump_nccl_trace_json = dump


def batch_isend_irecv(*ops):
    """Takes pairs of "send" or "recv" and a peer. Only their arrival is carried, over the store."""
    store, rank = dist.group.WORLD._store, dist.get_rank()
    _numbers["p2p_seq_id"] += 1
    turns = {}
    for kind, peer in ops:
        _add_entry(f"{kind} {rank}{'->' if kind == 'send' else '<-'}{peer}", is_p2p=True)
        other = {"send": "recv", "recv": "send"}[kind]
        turns[f"{peer} {other} {rank}"] = store.add(f"{rank} {kind} {peer}", 1)

    def is_done():
        with contextlib.suppress(dist.DistError):
            return all(store.add(key, 0) >= turn for key, turn in turns.items())

    _enqueue("coalesced", is_done, is_p2p=True)


def _add_entry(name, is_p2p):
    state = {"state": "scheduled", "retired": False}
    _entries.append({"profiling_name": f"nccl:{name}", "is_p2p": is_p2p, **state, **_numbers})
    return _entries[-1]


def _enqueue(name, is_done, is_p2p=False):
    number = _counts["enqueued"] = _numbers["p2p_seq_id" if is_p2p else "collective_seq_id"]
    _queue.append((number, time.monotonic(), is_done, _add_entry(name, is_p2p)))


class LikeNccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._store = dist.ProcessGroupGloo(store, rank, size, timeout), store
        threading.Thread(target=self._watch, daemon=True).start()

    def getBackendName(self):
        return "like_nccl"

    def allreduce(self, tensors, opts=None):
        work = None if is_network_broken else self._gloo.allreduce(tensors)
        _numbers["collective_seq_id"] += 1
        _enqueue("all_reduce", lambda: work and work.is_completed() and _has_succeeded(work))
        enqueued = torch.futures.Future()
        enqueued.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(enqueued)

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1)])
        _wait_for_the_queue()
        return work

    def shutdown(self):
        _wait_for_the_queue()
        self._store.add("leaving", 1)
        with contextlib.suppress(dist.DistError):  # the store's host has left, after all came
            while self._store.add("leaving", 0) < self.size():
                time.sleep(0.02)

    def _watch(self):
        while True:
            time.sleep(0.005)
            if cuda_fault:
                self._abort(f"{cuda_fault}\nCUDA kernel errors might be asynchronously reported")
            if not _queue:
                continue
            number, began, is_done, entry = _queue[0]
            if is_done():
                entry.update(state="completed", retired=True)
                _counts["completed"] = number
                _queue.pop(0)
            elif time.monotonic() - began > TIMEOUT:
                text = (
                    f"[Rank {self.rank()}] Watchdog caught collective operation timeout:"
                    f" WorkNCCL(SeqNum={number}, OpType=ALLREDUCE, NumelIn=1, NumelOut=1,"
                    f" Timeout(ms)={TIMEOUT * 1000:.0f}) ran for {TIMEOUT * 1000 + 20:.0f}"
                    " milliseconds before timing out."
                )
                self._log(text)
                time.sleep(SLEEP_BEFORE_ABORT)
                self._abort(text)

    def _log(self, text):
        os.write(2, f"[rank{self.rank()}]:[E ProcessGroupNCCL.cpp:683] {text}\n".encode())

    def _abort(self, cause):
        text = (
            f"[PG ID 0 PG GUID 0(default_pg) Rank {self.rank()}] Process group watchdog thread"
            f" terminated with exception: {cause}\nException raised from run at"
            f" ProcessGroupNCCL.cpp:2063 (most recent call first):\n{FRAMES}"
        )
        self._log(text)
        thrown = "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        for piece in (thrown, "  what():  ", text, "\n"):
            os.write(2, piece.encode())
        os.abort()


def _has_succeeded(work):
    try:
        return work.wait()
    except RuntimeError:
        return False


torch.Tensor.item = item
dist.Backend.register_backend("like_nccl", LikeNccl, devices=["cpu"])
