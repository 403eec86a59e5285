"""A block whose forward a test chooses, and the comparison with its unpatched twin."""

import copy

import torch
from support import recorded_layers
from torch import nn

from cutlass_glu import patch


class Config:
    def __init__(self):
        self.factor = 1.0

    def get_factor(self):
        return self.factor


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.p, self.q, self.act, self.out = nn.Linear(8, 16), nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 8)
        self.scale, self.learned, self._body = 1.0, nn.Parameter(torch.ones(16)), body
        self.seen, self.config = [], Config()
        self.register_buffer("mask", None)

    def forward(self, x):
        return self._body(self, x)


def swiglu(block, x):
    y = block.q(x) * block.act(block.p(x) * block.scale * block.config.factor * getattr(block, "later", 1))
    y = y * getattr(block.q, "multiplier", 1)
    return block.out(y if block.mask is None else y * block.mask)


def product(block, x):
    return block.act(block.p(x)) * block.q(x)


def with_twin(block):
    """Patches the block, and returns it with a copy that is not patched."""
    twin = copy.deepcopy(block)
    patch(block)
    return block, twin


def results(block, x):
    """The output and every gradient, with the same dropout each time."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_(torch.is_grad_enabled())
    out = block(x)
    if not out.requires_grad:
        return out, ()
    leaves = [x, *(parameter for parameter in block.parameters() if parameter.requires_grad)]
    dout = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
    return out, torch.autograd.grad(out, leaves, dout, materialize_grads=True)


def assert_alike(block, twin, x=None, *, fused):
    """Unfused, the bits must be the same. `fused=None` allows either way."""
    x = torch.randn(2, 5, 8) if x is None else x
    with recorded_layers() as calls:
        found = results(block, x)
    assert fused in (None, bool(calls))
    slack = 8 * torch.finfo(min(x.dtype, found[0].dtype, key=lambda dtype: dtype.itemsize)).eps
    slack = (0.05 if torch.is_autocast_enabled("cpu") else slack) if calls else 0
    torch.testing.assert_close(found, results(twin, x), rtol=slack, atol=slack)
    return bool(calls)
