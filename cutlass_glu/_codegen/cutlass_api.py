"""All contact with CUTLASS's Python interface, which is pinned because upstream has deprecated it."""

import ast
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import cutlass_library as library
from cutlass_library.gemm_operation import EmitGemmUniversal3xInstance, GemmOperation

from .tiles import Format, Schedule, Tile, enumerator

# Importing the frontend creates compiled_cache.db in the current directory.
_start = os.getcwd()
with tempfile.TemporaryDirectory() as _scratch:
    os.chdir(_scratch)
    try:
        from cutlass_cppgen import Tensor
        from cutlass_cppgen.backend.evt.frontend import PythonASTFrontend
        from cutlass_cppgen.backend.evt.ir import ComputeNode, LoadNode
        from cutlass_cppgen.backend.library import ActivationOp, op_tag
    finally:
        os.chdir(_start)

DTYPES = ("f16", "bf16", "f32")  # In the order of cutlass_glu::DataType.

_KERNEL_SCHEDULES = {
    Schedule.PINGPONG: library.KernelScheduleType.TmaWarpSpecializedPingpong,
    Schedule.DECODE: library.KernelScheduleType.TmaWarpSpecialized,
    Schedule.FLEXIBLE: library.KernelScheduleType.TmaWarpSpecializedPingpong,
    Schedule.GROUPED: library.KernelScheduleType.TmaWarpSpecializedPingpong,
    Schedule.RAGGED: library.KernelScheduleType.TmaWarpSpecializedPingpong,
    Schedule.COOPERATIVE: library.KernelScheduleType.TmaWarpSpecializedCooperative,
    Schedule.GROUPED_COOPERATIVE: library.KernelScheduleType.TmaWarpSpecializedCooperative,
    Schedule.MULTISTAGE: library.KernelScheduleType.Multistage,
}


@dataclass(frozen=True)
class Node:
    """A value in an epilogue's DAG: an input, a constant, a copy, or a function of earlier nodes."""

    name: str
    inputs: tuple[str, ...] = ()
    constant: float | None = None
    functor: str | None = None  # One of CUTLASS's, for arithmetic.
    function: str | None = None  # One of `Ops`.


class _Frontend(PythonASTFrontend):  # type: ignore[misc]
    def ast_op_to_bindings(self, op: Any) -> Any:
        # Calls keep their names: CUTLASS's own activations are neither as fast nor available in float64.
        return op if isinstance(op, str) else super().ast_op_to_bindings(op)


def parse_epilogue(function: ast.FunctionDef) -> list[Node]:
    """The DAG of `function`, inputs before their users. Its result must be named D."""
    frontend = _Frontend(cc=90)
    example = Tensor(element=library.DataType.f32, shape=(64, 64), layout_tag=library.LayoutType.RowMajor)
    frontend.example_inputs = dict.fromkeys([*(arg.arg for arg in function.args.args), "D"], example)
    # Parse only: the passes that follow assume a single accumulator.
    frontend.visit(function)

    dag = frontend.dag_ir
    nodes = []
    for meta in dag.node_metas_topological_order():
        inputs = tuple(dag.get_all_inputs(meta.name))
        if isinstance(meta, LoadNode):
            nodes.append(Node(meta.name, constant=meta.tensor.value if meta.tensor.is_constant else None))
        elif not isinstance(meta, ComputeNode) or meta.fn == ActivationOp.Identity:
            nodes.append(Node(meta.name, inputs))
        elif isinstance(meta.fn, str):
            nodes.append(Node(meta.name, inputs, function=meta.fn))
        else:
            nodes.append(Node(meta.name, inputs, functor=op_tag(meta.fn)))
    return nodes


class _GatesFunctor:
    def emit_declaration(self) -> str:
        return "Gates"


def _stored_as(tile: Tile, dtype: str) -> str:
    return {Format.HALF: dtype, Format.TF32: "tf32"}.get(tile.format, "e4m3")


def _how_it_multiplies(tile: Tile, dtype: str) -> str:
    if tile.schedule.arch == 80:
        return "cute::Shape<cute::_{}, cute::_{}>".format(*tile.warps)
    is_ragged = tile.schedule is Schedule.RAGGED  # It sums over rows, which is not how either side is stored.
    x, weights = (
        f"cute::GMMA::Major::{'MN' if is_ragged or is_by_k else 'K'}"
        for is_by_k in (False, tile.purpose.is_by_k)
    )
    orders = f"{x}, {weights}" if tile.schedule is Schedule.PINGPONG else f"{weights}, {x}"
    form = f"SS<{orders}>" if tile.format is Format.HALF else "SS_TN<>"  # The others read only rows of K.
    types, depth = _stored_as(tile, dtype).upper() * 2, tile.instruction[2]
    wgmmas = [f"cute::SM90_64x{width}x{depth}_F32{types}_{form}" for width in tile.widths]
    return f"cute::tuple<{', '.join(wgmmas)}>" if len(wgmmas) > 1 else wgmmas[0]


class _InstanceEmitter(EmitGemmUniversal3xInstance):  # type: ignore[misc]
    """Instantiates one of our dual GEMMs where the base class would instantiate GemmUniversal."""

    def __init__(self, tile: Tile, dtype: str, use: str) -> None:
        super().__init__()
        self.epilogue_functor = _GatesFunctor()
        purpose = "" if tile.schedule is Schedule.RAGGED else f", {enumerator(tile.purpose)}"
        has_one_type = tile.schedule in (
            Schedule.FLEXIBLE,
            Schedule.GROUPED,
            Schedule.RAGGED,
            Schedule.MULTISTAGE,
        )
        # CUTLASS's name does not tell our schedules apart, and the linker merges kernels of one name.
        struct = f"${{operation_name}}_{tile.schedule.label}_{tile.purpose.name.lower()}"
        self.gemm_template = f"""
struct {struct} : sm{tile.schedule.arch}::{tile.schedule.template}<
    ${{element_a}},{"" if has_one_type else " ${element_c},"}
    cute::Shape<cute::Int<${{tile_shape_m}}>, cute::Int<${{tile_shape_n}}>, cute::Int<${{tile_shape_k}}>>,
    ${{stages}},
    {_how_it_multiplies(tile, dtype)},
    ${{epilogue_functor}}{purpose}> {{}};

{use.replace("$struct", struct)}
"""


def emit_instance(tile: Tile, dtype: str, use: str) -> str:
    """The C++ struct for `tile` in `dtype`, and then `use`, in which $struct stands for its name."""
    element, accumulator = library.DataType[dtype], library.DataType.f32
    stored, arch = library.DataType[_stored_as(tile, dtype)], tile.schedule.arch
    description = library.TileDescription(
        [tile.m, tile.n, tile.k],
        tile.stages,
        [*tile.warps, 1],
        library.MathInstruction(
            [*tile.instruction], stored, stored, accumulator, library.OpcodeClass.TensorOp
        ),
        min_compute=arch,
        max_compute=90 if arch == 90 else 1024,
        cluster_shape=[0, 0, 1],  # Chosen at launch.
    )
    emitter, alignment = _InstanceEmitter(tile, dtype, use), 128 // library.DataTypeSize[stored]
    operation = GemmOperation(
        library.GemmKind.Universal3x,
        arch,
        description,
        A=library.TensorDescription(stored, library.LayoutType.RowMajor, alignment),
        B=library.TensorDescription(stored, library.LayoutType.ColumnMajor, alignment),
        C=library.TensorDescription(element, library.LayoutType.RowMajor, 1),
        element_epilogue=accumulator,
        epilogue_functor=emitter.epilogue_functor,
        kernel_schedule=_KERNEL_SCHEDULES[tile.schedule],
    )
    return str(emitter.emit(operation))
