"""Writes the gates that some Python files define as JSON, for the generator:  OUTPUT FILE..."""

import json
import sys
from collections.abc import Iterable
from dataclasses import asdict, replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from .._codegen.activations import SPELLINGS
from .._codegen.programs import Program
from .definition import Gate


def gates_in(path: Path) -> dict[str, Gate]:
    """By the names of their variables. Runs the file, which may import those beside it."""
    if not path.is_file():
        raise ValueError(f"{path} is no file")
    # torch.compile looks a function's module up by its name.
    loader = SourceFileLoader(f"_cutlass_glu_gates_{len(sys.modules)}", str(path))
    module = sys.modules[loader.name] = ModuleType(loader.name)
    module.__file__ = str(path)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        loader.exec_module(module)
    finally:
        sys.path.remove(folder)
    gates = {name: item for name, item in vars(module).items() if isinstance(item, Gate)}
    if not gates:
        raise ValueError(f"{path} defines no gate; expected a function with @cutlass_glu.gate")
    return gates


def _programs(paths: Iterable[Path]) -> list[Program]:
    """C++ knows each by its variable's name too."""
    programs: dict[str, Program] = {}
    owners = {spelling: known.name for spelling, known in SPELLINGS.items()}
    for path in paths:
        for variable, gate in gates_in(path).items():
            if (owner := owners.setdefault(variable.lower(), gate.name)) != gate.name:
                raise ValueError(f"{path} calls a gate {variable}, which already means {owner}")
            known = programs.get(gate.name, gate._program)
            programs[gate.name] = replace(known, aliases=(*known.aliases, variable))
    return [*programs.values()]


if __name__ == "__main__":
    output, *files = map(Path, sys.argv[1:])
    output.write_text(json.dumps([*map(asdict, _programs(files))]))
