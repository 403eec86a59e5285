"""The `cutlass-glu` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import torch

from .. import __version__
from . import bench, demo, info


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="cutlass-glu", description="The fused gated linear unit.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("demo", demo), ("info", info), ("bench", bench)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if module is not info:
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    if argv is None:  # As the command. Under `| head` it ends quietly, as other commands do.
        signal.signal(signal.SIGPIPE, lambda *_: os._exit(128 + signal.SIGPIPE))
    try:
        with torch.no_grad():
            status: int = arguments.run(arguments)
        # Meet a closed pipe here and not at exit. Unlike sys.stdout.flush(), this allows for no stdout.
        print(end="", flush=True)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"cutlass-glu {arguments.command}: {error}", file=sys.stderr)
        return 1
    return status
