"""The fused gated linear unit: `y = act(x @ w.T + b) * (x @ v.T + c)`."""

import importlib.metadata as _metadata
import pkgutil as _pkgutil

# Python started in a checkout finds these sources first, but only the installed copy has the libraries.
__path__ = _pkgutil.extend_path(__path__, __name__)

from ._api import explain, fused_glu, gated_mlp, glu, grouped_mlp, moe
from ._engine.backend import backend
from ._gates.definition import gate
from ._models.experts_module import Experts
from ._models.modules import GLU, GatedMLP
from ._models.patching import patch, unpatch
from ._spec.float8 import Float8Weight
from ._stored import restore

from . import _version1  # noqa: F401  # isort: skip (it adds to the modules above)

__version__ = next((found.version for found in _metadata.distributions(name="cutlass-glu")), "unknown")
__all__ = [
    "GLU",
    "Experts",
    "Float8Weight",
    "GatedMLP",
    "backend",
    "explain",
    "fused_glu",
    "gate",
    "gated_mlp",
    "glu",
    "grouped_mlp",
    "moe",
    "patch",
    "restore",
    "unpatch",
]
