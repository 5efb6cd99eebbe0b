"""What watching a job's progress costs it, and how soon it trains again after a rank's death."""

import json
import random
import sys
from statistics import median

from benchmarks.timing import compare, show, time_once, verdict
from tests.harness.cluster import Cluster

# Two processes differ in speed by more than the target. So one process takes turns with itself, and
# in every other turn holds a lock without which the hook's thread cannot look.
SMALL_STEPS = """
import json, random, sys, threading, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 16))
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.ones(4, 16)

def turn(seconds=0.5):
    began, steps = time.perf_counter(), 0
    while (took := time.perf_counter() - began) < seconds:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        steps += 1
    return took / steps

turn(3)
meter = sys.modules["sshlaunch_hook.hook.reporter"].meter.__self__
times, look, spent = {"watched": [], "alone": []}, meter._look, []
pause = threading.Lock()

def look_unless_paused():
    with pause:
        spent.append(time.thread_time())
        return look()

meter._look = look_unless_paused
for _ in range(int(sys.argv[1])):
    for kind in random.sample(list(times), 2):
        kind == "alone" and pause.acquire()
        times[kind].append(turn())
        kind == "alone" and pause.release()
print(json.dumps({**times, "share": (spent[-1] - spent[0]) / (0.5 * int(sys.argv[1]))}))
"""
DIES_ONCE = """
import os, signal, time, torch, torch.distributed as dist
is_again = os.path.exists("died")
layer = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(layer.parameters())
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(layer)
for step in range(1000):
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    if is_again:
        with open("stepped", "a") as file:
            file.write(f"{time.monotonic()}\\n")
        break
    if step == 20 and dist.get_rank() == 1:
        with open("died", "w") as file:
            file.write(f"{time.monotonic()}")
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.01)
del model
dist.destroy_process_group()
"""


def watching(rounds: int) -> None:
    """small steps of DistributedDataParallel, while --hang-timeout watches and while it cannot"""
    with Cluster(1) as cluster:
        (cluster.shared / "steps.py").write_text(SMALL_STEPS)
        words = ["-q", "-H", "hostfile", "--hang-timeout", "1m", "--per-rank", "steps.py"]
        argv = ["sshlaunch", "run", *words, str(36 * rounds)]
        done = cluster.run("head", argv, check=True, timeout=60 * (rounds + 1))
    times = json.loads(done.stdout.partition(" ")[2])
    print(f"  a step takes {median(times['alone']) * 1e6:.0f} microseconds unwatched")
    compare("watched to unwatched", times["watched"], times["alone"], 1.01)
    verdict("the watching thread's % of a core", 100 * times["share"], 1)


def restart(rounds: int) -> None:
    """2 nodes: from the SIGKILL of a rank to the first training step of the next attempt"""
    ours = "sshlaunch run -H hostfile --max-restarts 1"
    # By default, torchrun keeps one store for all attempts. A new rank can then read the address of
    # a dead one, which costs a further restart or hangs the job.
    variables = "GLOO_SOCKET_IFNAME=eth0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"
    torchrun = (
        f"cd $PWD; {variables} {sys.executable} -m torch.distributed.run --nnodes 2"
        " --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint node1:29400 dies.py"
    )
    scripts = {
        "torchrun": f'ssh node1 "{torchrun}" & ssh node2 "{torchrun}" && wait $!',
        "cold": f"{ours} dies.py",
        "warm": f"{ours} --warm dies.py",
    }
    took: dict[str, list[float]] = {name: [] for name in scripts}
    with Cluster(2, visible=[sys.base_prefix]) as cluster:
        (cluster.shared / "dies.py").write_text(DIES_ONCE)
        died, stepped = cluster.shared / "died", cluster.shared / "stepped"

        def measure(name: str) -> float:
            died.unlink(missing_ok=True)
            stepped.unlink(missing_ok=True)
            time_once(cluster, scripts[name], lambda output: "runs cold" not in output)
            first, second = map(float, stepped.read_text().split())
            return max(first, second) - float(died.read_text())

        measure("warm")
        for _ in range(rounds):
            for name in random.sample(list(scripts), len(scripts)):
                took[name].append(measure(name))
    show(took)
    compare("cold to torchrun", took["cold"], took["torchrun"], 1.05)
    compare("warm to torchrun", took["warm"], took["torchrun"], 0.2)
