"""Assembles the generated files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .activations import Activation
from .cutlass_api import DTYPES, emit_instance
from .tiles import TILES, Cluster, Format, Tile, enumerator
from .visitors import emit_gates


def _file(includes: Iterable[str], body: str) -> str:
    lines = "".join(f'#include "{include}"\n' for include in includes)
    return f"// Generated; do not edit.\n{lines}\nnamespace cutlass_glu::detail {{\n\n{body}\n}}\n"


def _includes(*tiles: Tile) -> list[str]:
    """For tiles of one schedule."""
    schedule = tiles[0].schedule
    includes = [
        f"kernels/sm{schedule.arch}/{schedule.header}.cuh",
        "cutlass/gemm/collective/collective_builder_decl.hpp",
    ]
    # CUTLASS's own switch for other widths of wgmma also brings the sparse ones, and doubles compile time.
    if {width for tile in tiles for width in tile.widths} - {8, 16, 32, 64, 96, 128, 192, 256}:
        includes += ["cute/arch/mma_sm90_gmma_ext.hpp", "cute/atom/mma_traits_sm90_gmma_ext.hpp"]
    return includes


def _launcher(tile: Tile, dtype: str) -> str:
    return f"launch_{tile.name}_{dtype}"


def _launched_instance(tile: Tile, dtype: str) -> str:
    signature = f"void {_launcher(tile, dtype)}(const Problem& problem, const Plan& plan, Stream stream)"
    return emit_instance(tile, dtype, f"{signature} {{\n  launch_op<$struct>(problem, plan, stream);\n}}")


def _string_literal(text: str) -> str:
    """Whatever a user calls a gate stays text."""
    escaped = re.sub(rb"\W", lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def _gate_row(activation: Activation) -> str:
    spellings = ", ".join(map(_string_literal, (activation.name, *activation.aliases)))
    return f"      {{std::vector<const char*>{{{spellings}}}}},\n"


def _kernel_row(tile: Tile, cluster: Cluster, min_capability: int) -> str:
    name = tile.name if cluster == (1, 1, 1) else "{}_cluster{}x{}x{}".format(tile.name, *cluster)
    launchers = (_launcher(tile, dtype) if dtype in tile.format.dtypes else "nullptr" for dtype in DTYPES)
    fields = [
        f'"{name}"',
        *map(enumerator, (tile.purpose, tile.format, tile.schedule)),
        f"{tile.m}, {tile.n}, {tile.k}, {tile.stages}",
        "{{{}, {}, {}}}".format(*cluster),
        # wgmma exists on compute capability 9.0 alone.
        "90, 90" if tile.schedule.arch == 90 else f"{min_capability}, INT32_MAX",
        f"{{{', '.join(launchers)}}}",
    ]
    return f"      {{{', '.join(fields)}}},\n"


def _catalog(activations: Sequence[Activation], tiles: Sequence[Tile], min_capability: int) -> str:
    launchers = "".join(
        f"void {_launcher(tile, dtype)}(const Problem&, const Plan&, Stream);\n"
        for tile in tiles
        for dtype in tile.format.dtypes
    )
    gates = "".join(map(_gate_row, activations))
    kernels = "".join(
        _kernel_row(tile, cluster, min_capability) for tile in tiles for cluster in tile.clusters
    )

    def table(element: str, name: str, rows: str) -> str:
        return (
            f"const std::vector<{element}>& {name}() {{\n"
            f"  static const std::vector<{element}> table = {{\n{rows}  }};\n"
            "  return table;\n}\n"
        )

    minimum = f"int min_capability() {{ return {min_capability}; }}\n"
    return "\n".join([launchers, table("Gate", "gates", gates), table("Kernel", "kernels", kernels), minimum])


def generate(
    activations: Sequence[Activation], tiles: Sequence[Tile], architectures: Sequence[int]
) -> dict[str, str]:
    """File names and their text. The name of a kernel source starts with the architecture that it needs."""
    tiles = [tile for tile in tiles if tile.schedule.arch != 90 or 90 in architectures]
    files = {
        "gates.cuh": "#pragma once\n"
        + _file(["cutlass/functional.h", "kernels/math.cuh"], emit_gates(activations, with_limited=True)),
        "catalog.cpp": _file(["catalog.h"], _catalog(activations, tiles, min(architectures))),
    }
    # One source for each template, use and dtype: few, since CuTe is slow to parse, yet enough to share out.
    groups: dict[tuple[int, str, str], list[Tile]] = defaultdict(list)
    for tile in tiles:
        use = "training" if tile.purpose.is_for_training else "forward"
        use = use if tile.format is Format.HALF else tile.format.family
        groups[tile.schedule.arch, tile.schedule.header, use].append(tile)
    for (arch, header, use), members in groups.items():
        includes = [*_includes(*members), "gates.cuh", "kernels/launch.cuh"]
        for dtype in members[0].format.dtypes:
            instances = "".join(_launched_instance(tile, dtype) for tile in members)
            files[f"sm{arch}_{header}_{use}_{dtype}.cu"] = _file(includes, instances)
    return files


_ELEMENTS = {"f16": "cutlass::half_t", "bf16": "cutlass::bfloat16_t", "f32": "float", "f64": "double"}
# By the names that the library asks for: the header, the parameters, and the kernel.
_ELEMENTWISE = {
    "gate": ("gate_pass", "GatePass", "gate_kernel<{}, {}, false>"),
    "gate_vectorised": ("gate_pass", "GatePass", "gate_kernel<{}, {}, true>"),
    "gate_backward": ("gate_backward", "GateBackward", "gate_backward_kernel<{}, {}>"),
}


def single_kernel(
    activation: Activation, name: str, dtype: str, params_bytes: int, shared_bytes: int
) -> tuple[str, str]:
    """A source for NVRTC, and the kernel in it to instantiate. The sizes are the library's."""
    body, here = emit_gates([activation]), "cutlass_glu::detail::"
    if name in _ELEMENTWISE:
        header, params, template = _ELEMENTWISE[name]
        includes, kernel = [f"kernels/{header}.cuh"], template.format(_ELEMENTS[dtype], f"{here}Gates")
    else:
        (tile,) = (tile for tile in TILES if tile.name == name)
        includes, params, kernel = (
            [*_includes(tile), "kernels/entry.cuh"],
            "Op::Params",
            f"dual_gemm_kernel<{here}Op>",
        )
        body += emit_instance(tile, dtype, "using Op = $struct;")
        body += f"static_assert(sizeof(Op::SharedStorage) == {shared_bytes:d});\n"
    body += f"static_assert(sizeof({params}) == {params_bytes:d});\n"
    return _file(["kernels/nvrtc_prelude.cuh", *includes], body), here + kernel
