"""Opens pickles of format 1, which name eight private objects. Each name leads to what now does its job."""

import sys
from types import ModuleType
from typing import Any

from torch import nn

from ._codegen.programs import Program, Step
from ._gates.definition import Gate
from ._models.classes import new_patched
from ._models.modules import GLU, GatedMLP


class _Dropped:
    """What a block remembered of how it was recognised."""

    def __init__(self, *_: Any) -> None:
        pass


def _new_block(original: type[nn.Module]) -> nn.Module:
    block = new_patched(original)

    def set_state(state: dict[str, Any]) -> None:
        del vars(block)["__setstate__"]
        block.__setstate__({key: value for key, value in state.items() if key != "_cutlass_glu_recipe"})

    vars(block)["__setstate__"] = set_state
    return block


_NAMES: dict[str, dict[str, Any]] = {
    "_models.patching": {"_new_patched": _new_block},
    "_models.recipe": {"Recipe": _Dropped},
    "_models.probe": {"Form": _Dropped},
    "_models.modules": {"GLU": GLU, "GatedMLP": GatedMLP},
    "_gates.definition": {"Gate": Gate},
    "_codegen.programs": {"Program": Program, "Step": Step},
}

for _path, _objects in _NAMES.items():
    _name = f"cutlass_glu.{_path}"
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_objects)
