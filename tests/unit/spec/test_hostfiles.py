import os
import re

import pytest

from sshlaunch.spec.build import build_hosts
from sshlaunch.spec.model import Host
from tests.unit.spec.helpers import ROOT, hosts_in, refusal, write

WARN = {"NCCL_DEBUG": "WARN"}
SAMPLES = {
    "ansible.ini": [
        Host("gpu01", "kim", slots=8, aliases=("gpu", "h100")),
        Host("gpu02", "kim", slots=8, aliases=("gpu", "h100")),
        Host("192.0.2.9", "kim", 2222, 16, aliases=("big", "gpu", "h100")),
        Host("store", "backup", aliases=("storage",)),
    ],
    "deepspeed.txt": [
        Host("worker-1", slots=8),
        Host("worker-2", slots=8),
        Host("worker-3", slots=2),
    ],
    "openmpi.txt": [
        Host("ash", "kim", slots=4),
        Host("birch", "kim", 2222, 4),
        Host("birch", "lee", 2223, 2),
    ],
    "plain.txt": [Host("ash"), Host("birch.example.org"), Host("192.0.2.7"), Host("2001:db8::7")],
    "mpich.txt": [
        Host("ash", slots=4),
        Host("birch", "kim", slots=2),
        Host("2001:db8::7", slots=4),
    ],
    "lsf.txt": [Host("ash", slots=4), Host("birch", slots=2)],
    "pbs.txt": [
        Host("birch", slots=3, slots_from_repeats=True),
        Host("ash", slots=2, slots_from_repeats=True),
    ],
    "ranges.txt": [Host(name, slots=8) for name in ("gpu09", "gpu10", "gpu07")]
    + [Host(name) for name in ("r1n1", "r1n2", "r2n1", "r2n2")],
    "addresses.txt": [
        Host("ash", addr="192.0.2.1", gpus=(0, 2)),
        Host("birch", addr="192.0.2.2", gpus=(4, 5, 6, 7), slots=2),
    ],
    "cluster.yaml": [
        Host("gpu01", "kim", slots=8, env=WARN),
        Host("gpu02", "kim", slots=8, env=WARN),
        Host("big", "kim", 2222, 16, env=WARN),
        Host(
            "old",
            "kim",
            slots=2,
            addr="192.0.2.9",
            gpus=(0, 2),
            python="/opt/conda/bin/python",
            workdir="/scratch/kim/proj",
            setup="/opt/site/prepare.sh",
            env=WARN | {"NCCL_IB_DISABLE": "1"},
        ),
    ],
}
SAVED_AS = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: ("# café\n" + text).encode("latin-1"),
    "tabs": lambda text: re.sub(r"(?<=[\w:]) ", "\t", text).replace("  ", "\t"),
    "non-breaking spaces": lambda text: text.replace(" ", "\xa0"),
    "indented": lambda text: re.sub("(?m)^", "   ", text),
    "trailing comments": lambda text: text.replace("\n", "  # it's fine\n"),
    "blank lines": lambda text: text.replace("\n", "\n \n\n"),
    "Slots = 8": lambda text: text.replace("slots=", "Slots = "),
    "no final newline": str.rstrip,
    "colours": lambda text: re.sub("(?m)^(.+)$", "\x1b[32m\\1\x1b[0m", text),
    "code fence": lambda text: f"```text\n{text}```\n",
}


@pytest.mark.parametrize("name", sorted(os.listdir(ROOT / "hostfiles")))
def test_each_sample_however_it_was_saved(name):
    text = (ROOT / "hostfiles" / name).read_text()
    for way, save in SAVED_AS.items():
        assert hosts_in(save(text)) == SAMPLES[name], way


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ash,birch slots=2", [Host("ash", slots=2), Host("birch", slots=2)]),
        ("ash, slots=2, port=22", [Host("ash", slots=2, port=22)]),
        ("ash: 4", [Host("ash", slots=4)]),
        ("ash:512", [Host("ash", slots=512)]),
        ('ash slots="22" gpus=0, 2', [Host("ash", slots=22, gpus=(0, 2))]),
        ("ash\u200b gpus=1,3", [Host("ash", gpus=(1, 3))]),
        ("kim@corp.example@ash", [Host("ash", "kim@corp.example")]),
        (
            "[::1]:2\nkim@fe80::1%eth0 4",
            [Host("::1", slots=2), Host("fe80::1%eth0", "kim", slots=4)],
        ),
        ("192.0.2.[1-2]", [Host("192.0.2.1"), Host("192.0.2.2")]),
        ("hosts:2\ndefaults", [Host("hosts", slots=2), Host("defaults")]),
        ("n[1-2]\nn2", [Host("n1"), Host("n2", slots=2, slots_from_repeats=True)]),
        ("- no\n- 010a\n- ash:12", [Host("no"), Host("010a"), Host("ash", slots=12)]),
        ('["ash", {"host": "b", "port": null}]', [Host("ash"), Host("b")]),
        (
            "hosts:\n- &a {host: a, slots: 2}\n- {<<: *a, host: b}",
            [Host("a", slots=2), Host("b", slots=2)],
        ),
    ],
)
def test_other_spellings(text, expected):
    assert hosts_in(text) == expected


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ash slot=8", "did you mean slots?"),
        ("ash ifhn=192.0.2.1", "did you mean addr?"),
        ("ash slots=0", "--exclude"),
        ("ash slots=two", "not a whole number"),
        ("ash slots=", "empty"),
        ("ash:2 slots=4", "twice"),
        ("ash port=70000", "65535"),
        ("-oProxyCommand=x", "cannot start with '-'"),
        ("kim@-ash", "cannot start with '-'"),
        ("ash:22", "'ash port=22' or 'ash slots=22'"),
        ("ash 2222", "ambiguous"),
        ("ash birch", "need commas"),
        ("ash,8", "ash:8"),
        ("slots=8", "name comes first"),
        ("gpu[04-01]", "write 01-04"),
        ("gpu[1-04]", "padded"),
        ("gpu[01-04", "brackets"),
        ("gpu[a-c]", "not a number"),
        ("gpu\u201301", "U+2013"),
        ("ash;reboot", "not a host name"),
        ("ash gpus=0,9999", "too large"),
        ("ash python=/bin/python", "YAML"),
        ("first slots=2", "listed twice (first on line 1)"),
        ("first addr=192.0.2.1", "listed twice"),
    ],
)
def test_mistakes_name_their_line(line, words):
    text = refusal(hosts_in, f"first\n\n{line}\n")
    assert text.startswith("hostfile:3: ")
    assert words in text


@pytest.mark.parametrize(
    ("text", "start", "words"),
    [
        ("", "hostfile: ", "no hosts"),
        ("# only\n", "hostfile: ", "no hosts"),
        ("hosts:\n", "hostfile:1: ", "no hosts"),
        (b"\x7fELF\x02\x01\x01" + bytes(range(256)), "hostfile ", "not a text file"),
        ("host:\n- ash", "hostfile:1: ", "did you mean hosts?"),
        ("hosts:\n- host: a\n  slot: 2", "hostfile:3: ", "did you mean slots?"),
        ("hosts:\n- a\n- name: b", "hostfile:3: ", "no `host:`"),
        ("hosts:\n  a:\n    slots: 2", "hostfile:1: ", "expected a list"),
        ("hosts:\n- host: a\n  port: 1\n  port: 2", "hostfile:4: ", "already set on line 3"),
        ("hosts:\n- a\n- 'b\n- c", "hostfile:3: ", "not valid YAML"),
        ("hosts:\n  - a\n\t- b", "hostfile:3: ", "tab"),
        ("hosts: [a]\n---\nhosts: [b]", "hostfile:3: ", "second YAML document"),
        ("hosts: &a [*a]", "hostfile:1: ", "anchor"),
        ("hosts: " + "[" * 50 + "]" * 50, "hostfile:1: ", "too deeply"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_files(text, start, words):
    message = refusal(hosts_in, text)
    assert message.startswith(start)
    assert words in message


def test_limits_hold_before_anything_is_expanded():
    assert len(hosts_in("n[1-10000]")) == 10_000
    assert "hostfile:2: more than 10,000 hosts" in refusal(hosts_in, "n[1-10000]\nash")
    assert "more than 10,000" in refusal(hosts_in, "a[1-999999999]b[1-999999999]")
    assert "larger than 4 MB" in refusal(build_hosts, {"hostfile": "/dev/zero"})
    assert "200,000 characters" in refusal(hosts_in, "a," * 200_000)
    assert "20 settings" in refusal(hosts_in, "a,b" + " port=1" * 9000)
    levels = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))
    assert "aliases" in refusal(hosts_in, f"a0: &a0 ash\n{levels}hosts: *a12")


def test_repeats_do_not_count_towards_the_limit():
    hosts = hosts_in("".join(f"n{number}\n" * 128 for number in range(200)))
    assert [host.slots for host in hosts] == [128] * 200


def test_a_missing_file_suggests_its_neighbour():
    write("hostfile", "ash")
    text = refusal(build_hosts, {"hostfile": "hostfiel"})
    assert text == "--hostfile: hostfiel does not exist | did you mean hostfile?"
    assert "directory" in refusal(build_hosts, {"hostfile": "."})


def test_a_pipe_is_a_hostfile():
    reader, writer = os.pipe()
    os.write(writer, b"ash\n")
    os.close(writer)
    assert build_hosts({"hostfile": f"/dev/fd/{reader}"}) == (Host("ash"),)
    os.close(reader)


def test_the_variable_is_the_last_resort(monkeypatch):
    assert "SSHLAUNCH_HOSTFILE" in refusal(build_hosts, {})
    monkeypatch.setenv("SSHLAUNCH_HOSTFILE", "cluster")
    assert refusal(build_hosts, {}).startswith("$SSHLAUNCH_HOSTFILE: cluster does not exist")
    write("cluster", "ash")
    assert build_hosts({}) == (Host("ash"),)
    assert build_hosts({"hosts": "birch"}) == (Host("birch"),)


def test_inline_lists():
    assert build_hosts({"hosts": ["g[1,3],big:8", "ash gpus=0,2,192.0.2.1 port=2"]}) == (
        Host("g1"),
        Host("g3"),
        Host("big", slots=8),
        Host("ash", gpus=(0, 2)),
        Host("192.0.2.1", port=2),
    )
    assert "use -H" in refusal(build_hosts, {"hosts": "./hostfile"})
