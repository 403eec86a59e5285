"""From a gate and the name of a kernel to a cubin."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import asdict
from typing import NamedTuple

from ..._codegen.programs import Program, digest
from . import cache
from .toolchain import GENERATOR, NoKernelError, Toolchain, find_toolchain


class Request(NamedTuple):
    """The arguments of the generator's `single_kernel`, and the GPU to compile for."""

    program: Program
    name: str
    dtype: str
    params_bytes: int
    shared_bytes: int
    capability: int


def _generate(request: Request) -> list[str]:
    fields = request._asdict() | {"program": asdict(request.program)}
    del fields["capability"]
    try:
        done = subprocess.run(
            [sys.executable, "-B", "-m", "_codegen.single"],
            input=json.dumps(fields),
            capture_output=True,
            text=True,
            cwd=GENERATOR.parent,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)},
            check=False,
        )
    except OSError as error:
        raise NoKernelError(f"the generator could not be started: {error}") from error
    if done.returncode != 0:
        raise NoKernelError(f"the generator failed:\n{done.stderr[-2000:]}")
    source_and_kernel: list[str] = json.loads(done.stdout.splitlines()[-1])
    return source_and_kernel


def _compile(request: Request, toolchain: Toolchain) -> bytes:
    print(
        f"cutlass_glu: compiling {request.name} in {request.dtype} for the gate {request.program.name}",
        file=sys.stderr,
        flush=True,
    )
    source, kernel = _generate(request)
    return toolchain.compile(
        source, kernel, f"sm_{request.capability}{'a' * request.name.startswith('sm90')}"
    )


def cubin(request: Request, is_capturing: bool = False) -> bytes:
    """Raises NoKernelError."""
    toolchain = find_toolchain()
    if isinstance(toolchain, str):
        raise NoKernelError(toolchain)
    contents = digest(request.program.steps, request.program.result), *request[1:], toolchain.fingerprint
    key = hashlib.sha256(repr(contents).encode()).hexdigest()
    if not is_capturing:
        return cache.read_or_make(key, lambda: _compile(request, toolchain))
    if cached := cache.read(key):
        return cached
    raise NoKernelError(
        f"a kernel for the gate {request.program.name} has yet to be compiled, which cannot happen "
        "while a graph is captured; make the same call once before the capture"
    )
