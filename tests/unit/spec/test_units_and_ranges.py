import random
import re

import pytest

from sshlaunch.spec.ranges import count_names, expand_names, fold_names, fold_numbers
from sshlaunch.spec.units import format_duration, format_size, parse_duration, parse_size
from tests.unit.spec.helpers import refusal


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        (0.5, 0.5),
        ("90s", 90),
        ("1.5m", 90),
        ("2H", 7200),
        ("1h30m", 5400),
        ("5 min", 300),
        ("3d", 259200),
        ("250ms", 0.25),
        ("0", 0),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-5", "5x", "m", "1:30", "1h30", "nan", "inf", "1,5m", 1e99])
def test_bad_durations(text):
    assert "not a duration" in refusal(parse_duration, text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("200G", 200 << 30), ("200gb", 200 << 30), ("1.5 GiB", 3 << 29), ("4k", 4096), (17, 17)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "2X", "1,5G"])
def test_bad_sizes(text):
    assert "not a size" in refusal(parse_size, text)


def test_formats():
    seconds = [0, 0.25, 1.54, 45, 59.7, 90, 300, 5400, 266400]
    assert " ".join(map(format_duration, seconds)) == "0s 0.25s 1.5s 45s 1m 1m30s 5m 1h30m 3d2h"
    sizes = [0, 1536, 2**20 - 1, 200 << 30]
    assert list(map(format_size, sizes)) == ["0 B", "1.5 KiB", "1 MiB", "200 GiB"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("ash", "ash"),
        ("g[09-10,07]", "g09 g10 g07"),
        ("g[9-10]", "g9 g10"),
        ("r[1-2]n[1-2].lab", "r1n1.lab r1n2.lab r2n1.lab r2n2.lab"),
        ("g[099-100]", "g099 g100"),
    ],
)
def test_expansion_keeps_order_and_padding(pattern, names):
    assert expand_names(pattern) == names.split()
    assert count_names(pattern) == len(names.split())


def test_folding():
    assert fold_names(["gpu01", "gpu02", "gpu03", "big"]) == "gpu[01-03],big"
    assert fold_names(["z9.lab", "a1", "z10.lab"]) == "z[9-10].lab,a1"
    assert fold_names(["ash:22", "ash:23"]) == "ash:22,ash:23"
    assert fold_numbers([5, 0, 2, 1, 1]) == "0-2,5"
    assert fold_names([]) == fold_numbers([]) == ""


def test_folded_names_expand_to_the_same_names():
    rng = random.Random(1)
    for _ in range(300):
        names = {
            rng.choice(["g", "r1n"])
            + str(rng.choice([0, 8, 97]) + rng.randrange(5)).zfill(rng.randrange(4))
            for _ in range(rng.randrange(1, 30))
        }
        patterns = re.findall(r"(?:\[.*?\]|[^,])+", fold_names(sorted(names)))
        assert sorted(name for p in patterns for name in expand_names(p)) == sorted(names)
