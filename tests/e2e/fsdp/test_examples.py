"""The wiring and FSDP examples, through `sshlaunch run` on two nodes."""

import runpy
import sys

import pytest
import torch

from tests.unit.fsdp.models import EXAMPLES, example


def test_each_node_echoes_the_five_variables(lab):
    options = ["--rank-order", "hostfile", "--nproc-per-node", 3, "--master-port", 23456]
    assert sorted(lab.run(*options, EXAMPLES / "echo_wiring.sh").stdout.splitlines()) == [
        f"[node{rank + 1}:{rank}] nproc_per_node=3 nnodes=2 node_rank={rank} "
        f"master_addr={lab.cluster.address('node1')} master_port=23456"
        for rank in range(2)
    ]


@pytest.mark.slow
def test_two_nodes_end_with_the_weights_of_one_process(lab, monkeypatch):
    saved = lab.folder / "captioner.pt"
    words = [EXAMPLES / "fsdp_train.py", "--steps", 3, "--save", saved]
    output = lab.run("--python", sys.executable, *words).stdout
    assert ":1] rank 1 of 2: step 2" in output
    assert "Expert (guarded)" in output
    lab.assert_nothing_left()

    monkeypatch.syspath_prepend(EXAMPLES)
    script = runpy.run_path(str(EXAMPLES / "fsdp_train.py"))
    torch.manual_seed(0)
    alone = example.small()
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.1, momentum=0.9)
    for step in range(3):
        alone(*script["made_up_batch"](step, 2 * script["SAMPLES_PER_RANK"])).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.load(saved), dict(alone.state_dict()))
