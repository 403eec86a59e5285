"""Writes the generated sources, and prints their paths as a CMake list.

CMake runs this as the top-level package `_codegen`, since importing `cutlass_glu` would import torch.
"""

import argparse
import json
from pathlib import Path

from .activations import ACTIVATIONS
from .programs import Program
from .sources import generate
from .tiles import TILES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("architectures", type=int, nargs="+")
    parser.add_argument("--gates", type=Path, help="users' gates, as _gates/export.py wrote them")
    arguments = parser.parse_args()
    programs = map(Program.from_json, json.loads(arguments.gates.read_text())) if arguments.gates else ()

    arguments.folder.mkdir(parents=True, exist_ok=True)
    files = {
        arguments.folder / name: text
        for name, text in generate([*ACTIVATIONS, *programs], TILES, arguments.architectures).items()
    }
    for path, text in files.items():
        # An untouched file is not compiled again.
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
    print(";".join(map(str, files)))


if __name__ == "__main__":
    main()
