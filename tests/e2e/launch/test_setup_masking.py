"""No part of a variable's value survives in the output of a failed --setup."""

import os
import random

import pytest

from sshlaunch.node.prepare.setup import TAIL_BYTES, masked_tail, run_setup
from sshlaunch.wire.errors import Refused


def test_a_password_is_neither_shown_nor_stored(local):
    local.write("env", "DB_USER=trainer\nDB_URL=postgres://trainer:Zq7xK2wv@db\n")
    words = ["--env-file", "env", "--setup", 'echo "cannot reach $DB_URL"; false', "hostname"]
    job = local.run(*words, status=125)
    files = [path for path in (local.folder / ".state").rglob("*") if path.is_file()]
    stored = "".join(path.read_text(errors="replace") for path in files)
    for text in (job.stdout + job.stderr, stored):
        assert "Zq7xK2wv" not in text
        assert "cannot reach $DB_URL" in text


@pytest.mark.parametrize(
    ("variables", "text", "shown"),
    [
        ({"A": "abcdefgh", "B": "efghijkl"}, "echo abcdefghijkl", "$A$B"),
        ({"A": "ababab"}, "echo abababab.", "$A."),
        ({"API_TOKEN": "hunter22", "B": "API_TOKEN"}, "echo $API_TOKEN", "$API_TOKEN"),
        ({"A": "pass\udcffword"}, 'echo "$A"', "$A"),
        ({"A": "x" * 9000}, 'echo "$A" end', "$A end"),
        ({"A": "one\n\ntwo\n" * 20}, 'echo "<$A>"', "<$A>"),
        ({"A": "one\ntwo\nsix"}, "echo $A", "$A"),
        ({"A": "one\ntwo\nsix"}, "echo \"$A\" | sed 's/^/  /; s/$/\\r/'", "  $A"),
        ({"A": "first line\nsecond line"}, 'echo "$A" | tail -n 1', "$A"),
        ({"A": "short"}, "echo $A", "short"),
    ],
)
def test_what_stands_in_place_of_a_value(tmp_path, variables, text, shown):
    env = {"PATH": os.defpath, "HOME": str(tmp_path)}
    with pytest.raises(Refused) as caught:
        run_setup(f"echo start; {text}; false", env, variables, str(tmp_path))
    assert caught.value.message.endswith(f"\n  {shown}")


def test_no_byte_of_any_value_survives(tmp_path):
    """Values and the text around them have no letter in common, so any leak shows."""
    rng = random.Random(5)
    letters = [*"ab" * 4, "é", "\udcff", "\udcc3", "\n", "\r", " "]
    for _ in range(500):
        source = "".join(rng.choices(letters, k=rng.choice([20, 200, 6000])))
        starts = [rng.randrange(len(source) - 6) for _ in range(rng.randint(1, 4))]
        spans = sorted((start, rng.randint(start + 6, len(source))) for start in starts)
        variables = {f"V{number}": source[a:b] for number, (a, b) in enumerate(spans)}
        pieces = [*variables.values(), "0" * rng.randrange(TAIL_BYTES), "1\n" * 9]
        pieces += [source[a:d] for a, b in spans for c, d in spans if a <= c <= b <= d]
        output = os.fsencode("-".join(rng.choices(pieces, k=6)) + "-END")
        (tmp_path / "output").write_bytes(output)
        with open(tmp_path / "output", "rb") as file:
            shown = masked_tail(file.fileno(), variables)
        assert set(shown) <= set("$V0123-END\n\r "), variables
        assert shown.count("-") == output[-TAIL_BYTES:].count(b"-")
        assert shown.endswith("-END")
