"""Tells whether some code computes a GLU, by running it on made-up projections.

The numbers and their gradients show which function it is, and its ops that it is the same on other numbers.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._arguments import LAYOUTS
from .._layouts import halves
from .._reference import TORCH_ACTIVATIONS
from . import op_rules
from .token_counts import TokenCounts

# Ordinary sizes tell the activations apart, and the large ones show a clamp.
_SCALES = (0.3, 1.0, 2.0, 3.0, 3.0, 30.0, 1e4, 1e8)
_SAMPLES = 1024


class Form(NamedTuple):
    activation: str
    layout: str | None
    gate: int  # Which of the projections is activated.


class Probe(TorchDispatchMode):
    def __init__(self, rank: int, width: int, dtype: torch.dtype = torch.float64, batch: int = 2) -> None:
        super().__init__()
        self.leading = (*(batch,) * (rank - 2), math.ceil(_SAMPLES / max(width, 1)) + batch)[: rank - 1]
        self.dtype = dtype
        self.projections: list[Tensor] = []
        self.arithmetic: list[Any] = []  # Each such op, with its constants.
        self._foreign_op: str | None = None  # The first that no GLU has.
        self._casts: list[tuple[Tensor, Tensor]] = []
        self._counts = TokenCounts(len(self.leading))
        self.multiplies = False  # Whether two things made from projections were multiplied.
        self._derived: dict[int, Tensor] = {}  # Kept alive, so that no id is used again.
        self._generator = torch.Generator().manual_seed(0)

    @property
    def objection(self) -> str | None:
        """Why what ran is no GLU, whatever its numbers."""
        if self._counts.decided:
            return "it depends on the number of tokens"
        return self._foreign_op and f"it applies {self._foreign_op}, which is no part of a GLU"

    def is_cast_of(self, tensor: object, source: object) -> bool:
        return any(tensor is cast and source is given for cast, given in self._casts)

    @contextmanager
    def running(self, has_gradients: bool = True) -> Iterator[None]:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            torch._C._DisableAutocast(),
            self._counts,
            self,
        ):
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For our own ops."""
        was_watching, self._counts.is_watching = self._counts.is_watching, False
        try:
            yield
        finally:
            self._counts.is_watching = was_watching

    def draw(self, width: int) -> Tensor:
        options: dict[str, Any] = {
            "size": (*self.leading, width),
            "generator": self._generator,
            "device": "cpu",
        }
        with self.aside():
            scales = torch.tensor(_SCALES, dtype=torch.float64, device="cpu")[
                torch.randint(len(_SCALES), **options)
            ]
            return (torch.randn(**options, dtype=torch.float64) * scales).to(self.dtype)

    def project(self, width: int) -> Tensor:
        self.projections.append(self.draw(width).requires_grad_())
        with self.aside():
            given = self.projections[-1].clone()  # The code may change it in place.
        self._derived[id(given)] = given
        return given

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not self._counts.is_watching:
            return op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        derived = [id(tensor) in self._derived for tensor in tensors]
        name = op_rules.stem_of(op)
        is_cast = name == "_to_copy"  # What becomes of its result is for the caller to judge.
        if not (
            is_cast or (tensors and all(derived) and op_rules.is_elementwise(op, args, len(self.leading)))
        ):
            self._foreign_op = self._foreign_op or name
        if not (op.is_view or name in op_rules.COPIES):
            self.arithmetic.append(
                (name, [leaf for leaf in tree_leaves((args, kwargs)) if not isinstance(leaf, Tensor)])
            )
        # Nothing may outlast the probe: no collective, no draw from a generator, no write to the model.
        is_lasting = torch.Tag.nondeterministic_seeded in op.tags or (
            op._schema.is_mutable and not all(derived)
        )
        if op.namespace != "aten" or is_lasting:
            raise RuntimeError(f"{op} has effects")
        with self.aside():
            result = op(*args, **kwargs or {})
        if any(derived):
            self._derived |= {id(leaf): leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        if is_cast:
            self._casts.append((result, args[0]))
        self.multiplies |= all(derived) and (name == "glu" or (name == "mul" and len(derived) == 2))
        return result

    def _pairings(self) -> Iterator[tuple[str | None, int, Sequence[Tensor]]]:
        if len(self.projections) == 2:
            yield None, 0, self.projections
            yield None, 1, self.projections[::-1]
        elif len(self.projections) == 1 and self.projections[0].shape[-1] % 2 == 0:
            for layout in LAYOUTS:
                yield layout, 0, halves(self.projections[0], layout, len(self.leading))

    def _agrees(self, y: Tensor, exact: Tensor, value: Tensor) -> bool:
        # Wide enough for code that works in float32, and far too narrow for the other GELU.
        if not ((y - exact).abs() <= 1e-5 * exact.abs() + 2e-6 * value.abs()).all():
            return False
        if not y.requires_grad:
            return not exact.requires_grad
        # With a weight that keeps every gradient of order one.
        weight = 1 / (1 + value.detach().abs())
        found, expected = (
            torch.autograd.grad(out, self.projections, weight, retain_graph=True, materialize_grads=True)
            for out in (y, exact)
        )
        return all(torch.allclose(*pair, rtol=1e-4, atol=2e-5) for pair in zip(found, expected, strict=True))

    def identify(self, y: object, expected: Form | None = None) -> Form | None:
        """The GLU of the projections that y is, if it is one. Knowing what is `expected` saves a search."""
        if not isinstance(y, Tensor) or id(y) not in self._derived or y.dtype != torch.float64:
            return None
        if any(tensor._backward_hooks or tensor.retains_grad for tensor in self._derived.values()):
            return None
        with self.aside():
            for layout, index, (gate, value) in self._pairings():
                for name, activation in TORCH_ACTIVATIONS.items():
                    form = Form(name, layout, index)
                    is_possible = y.shape == gate.shape == value.shape and expected in (None, form)
                    if is_possible and self._agrees(y, activation(gate) * value, value):
                        return form
        return None
