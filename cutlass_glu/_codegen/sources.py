"""Assembles the generated files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .activations import Activation
from .cutlass_api import DTYPES, emit_instance
from .tiles import Cluster, Pass, Tile
from .visitors import emit_gates


def _file(includes: Iterable[str], body: str) -> str:
    lines = "".join(f'#include "{include}"\n' for include in includes)
    return f"// Generated; do not edit.\n{lines}\nnamespace cutlass_glu::detail {{\n\n{body}\n}}\n"


def _launcher(tile: Tile, dtype: str) -> str:
    return f"launch_{tile.name}_{dtype}"


def _gate_row(activation: Activation) -> str:
    spellings = ", ".join(f'"{spelling}"' for spelling in (activation.name, *activation.aliases))
    return f"      {{std::vector<const char*>{{{spellings}}}}},\n"


def _kernel_row(tile: Tile, cluster: Cluster, min_capability: int) -> str:
    name = tile.name if cluster == (1, 1, 1) else "{}_cluster{}x{}x{}".format(tile.name, *cluster)
    fields = [
        f'"{name}"',
        tile.purpose.enumerator,
        f"Schedule::k{tile.schedule.label.title()}",
        f"{tile.m}, {tile.n}, {tile.k}, {tile.stages}",
        "{{{}, {}, {}}}".format(*cluster),
        # wgmma exists on compute capability 9.0 alone.
        "90, 90" if tile.schedule.arch == 90 else f"{min_capability}, INT32_MAX",
        f"{{{', '.join(_launcher(tile, dtype) for dtype in DTYPES)}}}",
    ]
    return f"      {{{', '.join(fields)}}},\n"


def _catalog(activations: Sequence[Activation], tiles: Sequence[Tile], min_capability: int) -> str:
    launchers = "".join(
        f"void {_launcher(tile, dtype)}(const Problem&, const Plan&, Stream);\n"
        for tile in tiles
        for dtype in DTYPES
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
        + _file(["cutlass/functional.h", "kernels/math.cuh"], emit_gates(activations)),
        "catalog.cpp": _file(["catalog.h"], _catalog(activations, tiles, min(architectures))),
    }
    # One source for each template, use and dtype: few, since CuTe is slow to parse, yet enough to share out.
    groups: dict[tuple[int, str, str], list[Tile]] = defaultdict(list)
    for tile in tiles:
        use = "forward" if tile.purpose is Pass.FORWARD else "training"
        groups[tile.schedule.arch, tile.schedule.header, use].append(tile)
    for (arch, header, use), members in groups.items():
        includes = [
            f"kernels/sm{arch}/{header}.cuh",
            "cutlass/gemm/collective/collective_builder_decl.hpp",
            "gates.cuh",
            "kernels/launch.cuh",
        ]
        for dtype in DTYPES:
            instances = "".join(emit_instance(tile, dtype, _launcher(tile, dtype)) for tile in members)
            files[f"sm{arch}_{header}_{use}_{dtype}.cu"] = _file(includes, instances)
    return files
