"""Models that each break a careless wrap policy in their own way."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

EXAMPLES = Path(__file__).resolve().parents[3] / "examples"
example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "fsdp_model.py")))

WIDTH = 8


class Block(nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """Sizes that are easy to add up: 64 parameters in the root and 64 in each layer."""

    def __init__(self, depth=4):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH, WIDTH))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(depth))


class Codec(Block):
    def __init__(self):
        super().__init__()
        self.code = nn.Parameter(torch.eye(WIDTH))

    def encode(self, x):
        return x @ self.code


class Awkward(nn.Module):
    """Each submodule but `plain` is shared, or is used without being called."""

    def __init__(self):
        super().__init__()
        self.plain = Block()
        self.read = nn.Linear(WIDTH, WIDTH)
        self.iterated = nn.Sequential(Block(), Block())
        self.entered = Block()
        self.codec = Codec()
        self.by_forward = nn.Linear(WIDTH, WIDTH)
        self.repeated = nn.ModuleList([Block()] * 2)
        self.stacked = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.scales = nn.ParameterList([torch.ones(WIDTH)])
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True), num_layers=2
        )

    def forward(self, x):
        x = self.plain(x.to(self.plain.up.weight.dtype))
        x = self.project(self.read(x))
        for block in self.iterated:
            x = block(x)
        up = self.entered.up
        x = self.entered.down(up(x))
        x = self.by_forward.forward(self.codec.encode(self.codec(x)))
        for _, block in enumerate(self.repeated):
            x = block(x)
        x = x + x @ torch.stack([layer.weight for layer in self.stacked]).sum(0)
        return (self.encoder(x * self.scales[0]) - 1).relu().square().mean()

    def project(self, x):
        return x @ self.read.weight


class Idler(Block):
    def forward(self, x, idle):
        return x if idle else super().forward(x)


class Routed(nn.Module):
    """An expert layer that is told which experts to call, which to throw away and which to idle."""

    def __init__(self, sizes):
        super().__init__()
        self.experts = nn.ModuleList(Idler(size) for size in sizes)
        self.shared = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, route, discard, idle):
        for number in route:
            result = self.experts[number](x, number in idle)
            if number not in discard:
                x = x + result
        return self.shared(x)


class Mixture(nn.Module):
    def __init__(self, sizes=(16, 16, 16)):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.moe = Routed(sizes)
        self.last = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, route, discard=(), idle=()):
        return self.last(self.moe(self.first(x), route, discard, idle)).square().mean()
