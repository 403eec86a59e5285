"""Prints the source of one kernel for one user's gate, for NVRTC. The request is JSON on standard input.

This runs in a process of its own, since importing CUTLASS's interface changes the current directory.
"""

import json
import sys


def main() -> None:
    # CUTLASS would spend seconds importing it.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from .programs import Program
    from .sources import single_kernel

    request = json.load(sys.stdin)
    print(json.dumps(single_kernel(Program.from_json(request.pop("program")), **request)))


if __name__ == "__main__":
    main()
