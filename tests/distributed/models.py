"""Small versions of the benchmark's models, whose sizes do not divide evenly among ranks."""

import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from tests.distributed.data import batch


class Gpt(nn.Module):
    def __init__(self, vocab, tied=False, dropout=0.0, width=24, heads=6):
        super().__init__()
        self.heads, self.rate = heads, dropout
        self.tokens, self.positions = nn.Embedding(vocab, width), nn.Embedding(5, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 181), nn.Linear(181, width)
        self.drop, self.head = nn.Dropout(dropout), nn.Linear(width, vocab, bias=not tied)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions.weight
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in self.qkv())
        rate = self.rate if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=rate)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(self.drop(F.gelu(self.up(self.norm2(x)))))
        return self.head(x).flatten(0, 1)

    def qkv(self):
        return self.q, self.k, self.v


class Rolled(nn.Module):
    """It mixes rows, so data ranks must exchange activations."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(70, 9), nn.Linear(9, 11)

    def forward(self, x):
        h = self.first(x)
        return self.second(h.cumsum(0) - h.amax(0))


def mlp():
    return nn.Sequential(nn.Linear(70, 67), nn.ReLU(), nn.Linear(67, 11))


def cnn():
    conv = nn.Conv2d(1, 4, 3, padding=1, bias=False)
    tail = nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 11)
    return nn.Sequential(conv, nn.BatchNorm2d(4), *tail)


MODELS = {
    "mlp": mlp,
    "cnn": cnn,
    "rolled": Rolled,
    "gpt": lambda: Gpt(37, dropout=0.2),
    "tied": lambda: Gpt(1031, tied=True),
    "head": lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1031)),
}


def backbone(name):
    """The model in float64, except "head"."""
    torch.manual_seed(0)
    x, dtype = (
        torch.from_numpy(batch(name, 0)[0]),
        torch.float32 if name == "head" else torch.double,
    )
    return gs.from_torch(MODELS[name]().to(dtype), (x.to(dtype) if x.is_floating_point() else x,))
