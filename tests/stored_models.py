"""What the files in `stored/` hold. They name these classes, so this file keeps its name.

Running it writes those files, with the cutlass_glu that Python finds, into the folder that it is given.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import cutlass_glu


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act, self.down = (
            nn.Linear(8, 12),
            nn.Linear(8, 12),
            nn.SiLU(),
            nn.Linear(12, 8),
        )
        self.scale = 1.0

    def forward(self, x):
        return self.down(self.act(self.gate(x) * self.scale) * self.up(x))


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(8, 16)

    def forward(self, x):
        value, gate = self.both(x).chunk(2, dim=-1)
        return value * F.gelu(gate)


def capped(gate, value):
    return F.silu(gate.clamp(max=0.25)) * (value + 1)


def new_model():
    model = nn.Sequential(
        Split(),
        Merged(),
        cutlass_glu.GLU(8, 8, activation="fast_gelu", layout="interleaved"),
        cutlass_glu.GatedMLP(8, 12, activation=cutlass_glu.gate(capped), recompute=True),
    )
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    assert cutlass_glu.patch(model).patched == ["0", "1"]
    return model


def write(folder):
    torch.manual_seed(0)
    model, x = new_model(), torch.randn(5, 8)
    torch.save(model, folder / "model.pt")
    torch.save({"state": model.state_dict(), "x": x, "out": model(x).detach()}, folder / "tensors.pt")
    (folder / "gate.txt").write_text(model[3].activation.name + "\n")
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds paths of the machine.
    torch.export.save(program, folder / "program.pt2")


if __name__ == "__main__":
    from stored_models import write  # Under the name by which tests import it.

    write(Path(sys.argv[1]))
