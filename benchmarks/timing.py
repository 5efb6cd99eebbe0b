"""Times whole commands on a cluster's head, and prints medians and ratios."""

import random
import subprocess
import time
from collections.abc import Callable, Iterable
from statistics import median, quantiles

from tests.harness.cluster import Cluster

RESAMPLES = 2000


def time_once(cluster: Cluster, script: str, is_right: Callable[[str], bool]) -> float:
    began = time.perf_counter()
    done = cluster.run("head", ["bash", "-o", "pipefail", "-c", script], timeout=900)
    took = time.perf_counter() - began
    if done.returncode or not is_right(done.stdout + done.stderr):
        raise subprocess.SubprocessError(f"{script}\n{done.stdout[-2000:]}\n{done.stderr[-2000:]}")
    return took


def race(
    cluster: Cluster, scripts: dict[str, str], is_right: Callable[[str], bool], rounds: int
) -> dict[str, list[float]]:
    """Contenders take turns in random order, so that drift and warm caches hit all alike."""
    for script in scripts.values():
        time_once(cluster, script, is_right)  # to warm up
    times: dict[str, list[float]] = {name: [] for name in scripts}
    for _ in range(rounds):
        for name in random.sample(list(scripts), len(scripts)):
            times[name].append(time_once(cluster, scripts[name], is_right))
    show(times)
    return times


def show(times: dict[str, list[float]]) -> None:
    for name, took in times.items():
        print(
            f"  {name:28}{median(took):7.2f} s   ({min(took):.2f} to {max(took):.2f})", flush=True
        )


def compare(what: str, ours: list[float], theirs: list[float], limit: float | None = None) -> None:
    """The ratio of the medians, and how far it moves when the rounds are resampled."""
    rounds = list(zip(ours, theirs, strict=True))
    ratios = []
    for _ in range(RESAMPLES):
        some_ours, some_theirs = zip(*random.choices(rounds, k=len(rounds)), strict=True)
        ratios.append(median(some_ours) / median(some_theirs))
    low, *_, high = quantiles(ratios, n=20)
    ratio, spread = median(ours) / median(theirs), f"90% in {low:.3f} to {high:.3f}"
    if limit is None:
        print(f"  => {what}: {ratio:.3f} ({spread})", flush=True)
    else:
        verdict(what, ratio, limit, f"; {spread}")


def compare_to_fastest(ours: str, times: dict[str, list[float]], peers: Iterable[str]) -> None:
    fastest = min(peers, key=lambda name: median(times[name]))
    compare(f"{ours} to the fastest peer ({fastest})", times[ours], times[fastest])


def verdict(what: str, value: float, limit: float, spread: str = "") -> None:
    met = "met" if value <= limit else "MISSED"
    print(f"  => {what}: {value:.3f} (target {limit:g}{spread}) {met}", flush=True)
