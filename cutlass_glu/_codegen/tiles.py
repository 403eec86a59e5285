"""The tile table: every kernel in the library is one row here, with one of the row's clusters."""

from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import partial


class Schedule(Enum):
    """The values are the architecture, and the header and class of the kernel."""

    PINGPONG = (90, "persistent_gemm", "PersistentGemm", "pingpong")
    DECODE = (90, "decode_gemm", "DecodeGemm", "decode")
    FLEXIBLE = (90, "flexible_gemm", "FlexibleGemm", "flexible")
    GROUPED = (90, "grouped_gemm", "GroupedGemm", "grouped")
    RAGGED = (90, "ragged_gemm", "RaggedGemm", "ragged")
    COOPERATIVE = (90, "cooperative_gemm", "CooperativeGemm", "cooperative")
    GROUPED_COOPERATIVE = (90, "grouped_cooperative_gemm", "GroupedCooperativeGemm", "grouped_cooperative")
    MULTISTAGE = (80, "multistage_gemm", "MultistageGemm", "multistage")

    def __init__(self, arch: int, header: str, template: str, label: str) -> None:
        self.arch = arch
        self.header = header
        self.template = template
        self.label = label


class Pass(IntEnum):
    """What a kernel computes; see `Pass` in problem.h."""

    FORWARD = 0
    SAVE = 1
    RECOMPUTE = 2
    DOWN = 3
    LINEAR = 4
    EXPERT_UP = 5
    EXPERT_UP_BY_K = 6
    EXPERT_DOWN = 7
    EXPERT_DOWN_BY_K = 8
    EXPERT_BRANCHES = 9
    EXPERT_BRANCHES_BY_K = 10
    EXPERT_WEIGHTS = 11

    @property
    def is_by_k(self) -> bool:
        """Whether the weights are stored as `[K, N]`."""
        return self is Pass.DOWN or self.name.endswith("BY_K")

    @property
    def is_for_training(self) -> bool:
        return Pass.SAVE <= self <= Pass.DOWN or self >= Pass.EXPERT_BRANCHES


class Format(IntEnum):
    """What the tensor cores read; see `Format` in problem.h."""

    HALF = 0
    TF32 = 1
    FLOAT8_ROWS = 2
    FLOAT8_BLOCKS = 3

    @property
    def family(self) -> str:
        return self.name.lower().partition("_")[0]

    @property
    def dtypes(self) -> tuple[str, ...]:
        """Of the biases and the result."""
        return ("f32",) if self is Format.TF32 else ("f16", "bf16")


def enumerator(member: Enum) -> str:
    """Its twin in C++."""
    return f"{type(member).__name__}::k{member.name.title().replace('_', '')}"


Cluster = tuple[int, int, int]  # Thread blocks along M, N and K.

ALONE: tuple[Cluster, ...] = ((1, 1, 1),)
SHARED_WEIGHTS: tuple[Cluster, ...] = ((2, 1, 1),)
SHARED_X: tuple[Cluster, ...] = ((1, 2, 1),)
SPLIT_K: tuple[Cluster, ...] = ((1, 1, 2), (1, 1, 4), (1, 1, 8))


@dataclass(frozen=True)
class Tile:
    """An m x n tile of y, so n rows of each of w and v. Clusters are chosen at launch and cost no code."""

    schedule: Schedule
    m: int
    n: int
    k: int
    stages: int
    clusters: tuple[Cluster, ...] = ALONE
    warps: tuple[int, int] = (4, 1)  # Along M and N; fixed by wgmma on Hopper.
    purpose: Pass = Pass.FORWARD
    format: Format = Format.HALF

    @property
    def instruction(self) -> tuple[int, int, int]:
        """The shape of its widest mma.sync or wgmma."""
        if self.schedule is Schedule.MULTISTAGE:
            return 16, 8, 16
        widths = {
            Schedule.PINGPONG: self.n if self.purpose is Pass.DOWN else 2 * self.n,
            Schedule.COOPERATIVE: 128,
            Schedule.GROUPED_COOPERATIVE: 128,
        }
        return 64, widths.get(self.schedule, self.m), self.k // 4

    @property
    def widths(self) -> range:
        """Of every instruction that it uses. A tile picks the narrowest that holds its tokens."""
        widest = self.instruction[1]
        if self.schedule is Schedule.FLEXIBLE:
            return range(48, widest + 1, 8)  # From kNarrowestFlexibleTile in plan.h.
        step = {Schedule.GROUPED: 16, Schedule.RAGGED: 64}.get(self.schedule, widest)
        return range(step, widest + 1, step)

    @property
    def name(self) -> str:
        purpose = "" if self.purpose is Pass.FORWARD else f"_{self.purpose.name.lower()}"
        kind = "" if self.format is Format.HALF else f"_{self.format.family}"
        return f"sm{self.schedule.arch}_{self.schedule.label}{purpose}{kind}_{self.m}x{self.n}x{self.k}"


_tf32 = partial(Tile, format=Format.TF32)
_by_rows = partial(Tile, format=Format.FLOAT8_ROWS)
_by_blocks = partial(Tile, format=Format.FLOAT8_BLOCKS)

TILES = [
    # The largest tiles that the registers hold move the fewest bytes, which wins at the power limit.
    Tile(Schedule.PINGPONG, 128, 96, 64, 5),
    Tile(Schedule.PINGPONG, 192, 64, 64, 5),
    # Several widths, so that one of them fills the last wave.
    Tile(Schedule.PINGPONG, 192, 56, 64, 5),
    Tile(Schedule.PINGPONG, 128, 88, 64, 5),
    Tile(Schedule.PINGPONG, 128, 80, 64, 5),
    Tile(Schedule.PINGPONG, 128, 64, 64, 6),
    Tile(Schedule.PINGPONG, 128, 56, 64, 7),
    Tile(Schedule.PINGPONG, 128, 48, 64, 7, ALONE + SHARED_WEIGHTS),
    # Small problems need small tiles to reach every SM.
    Tile(Schedule.PINGPONG, 64, 64, 64, 8, ALONE + SHARED_WEIGHTS),
    Tile(Schedule.PINGPONG, 64, 32, 64, 12, ALONE + SHARED_WEIGHTS),
    # Stages for two blocks on an SM.
    Tile(Schedule.DECODE, 8, 64, 64, 6, ALONE + SPLIT_K),
    Tile(Schedule.DECODE, 16, 64, 64, 6, ALONE + SPLIT_K),
    Tile(Schedule.DECODE, 32, 64, 64, 5, ALONE + SPLIT_K),
    # With more tokens one deep pipeline beats two shallow ones.
    Tile(Schedule.DECODE, 64, 64, 64, 8, ALONE + SPLIT_K),
    # For an M that lies between multiples of 128, which the tiles above would pad.
    Tile(Schedule.FLEXIBLE, 144, 64, 64, 6, ALONE + SHARED_WEIGHTS),
    Tile(Schedule.FLEXIBLE, 192, 64, 64, 5),
    # The down projection, for few tokens. With room for two blocks, some SMs would get two and others none.
    Tile(Schedule.DECODE, 32, 128, 64, 10, ALONE + SPLIT_K, purpose=Pass.LINEAR),
    Tile(Schedule.DECODE, 64, 128, 64, 8, ALONE + SPLIT_K, purpose=Pass.LINEAR),
    # All fit the 99 KB of the RTX and L4/L40 cards.
    Tile(Schedule.MULTISTAGE, 128, 128, 32, 4, warps=(2, 4)),
    Tile(Schedule.MULTISTAGE, 128, 64, 32, 3, warps=(2, 2)),
    Tile(Schedule.MULTISTAGE, 128, 64, 64, 3, warps=(2, 4)),
    Tile(Schedule.MULTISTAGE, 64, 32, 64, 4, warps=(2, 2)),
    Tile(Schedule.MULTISTAGE, 16, 32, 64, 4, warps=(1, 4)),
    # Training has many tokens, so a few tiles serve. Those that read in the epilogue give it a stage.
    Tile(Schedule.PINGPONG, 128, 96, 64, 5, ALONE + SHARED_X, purpose=Pass.SAVE),
    Tile(Schedule.PINGPONG, 128, 64, 64, 6, ALONE + SHARED_X, purpose=Pass.SAVE),
    Tile(Schedule.PINGPONG, 64, 32, 64, 12, purpose=Pass.SAVE),
    Tile(Schedule.MULTISTAGE, 128, 64, 32, 3, warps=(2, 2), purpose=Pass.SAVE),
    Tile(Schedule.PINGPONG, 128, 96, 64, 4, purpose=Pass.RECOMPUTE),
    Tile(Schedule.PINGPONG, 128, 64, 64, 5, ALONE + SHARED_X, purpose=Pass.RECOMPUTE),
    Tile(Schedule.PINGPONG, 64, 64, 64, 7, purpose=Pass.RECOMPUTE),
    Tile(Schedule.MULTISTAGE, 128, 64, 32, 3, warps=(2, 2), purpose=Pass.RECOMPUTE),
    # With one weight, the same registers hold twice the columns.
    Tile(Schedule.PINGPONG, 128, 192, 64, 4, purpose=Pass.DOWN),
    Tile(Schedule.PINGPONG, 128, 128, 64, 5, purpose=Pass.DOWN),
    Tile(Schedule.PINGPONG, 64, 64, 64, 10, purpose=Pass.DOWN),
    # Experts. One deep pipeline beats two blocks on an SM, even for a single token.
    *(
        Tile(Schedule.GROUPED, tokens, columns, 64, stages, purpose=purpose)
        for purpose, columns in (
            (Pass.EXPERT_UP, 64),
            (Pass.EXPERT_UP_BY_K, 64),
            (Pass.EXPERT_DOWN, 128),
            (Pass.EXPERT_DOWN_BY_K, 128),
        )
        for tokens, stages in ((32, 10), (128, 6), (192, 5))
    ),
    Tile(Schedule.GROUPED, 192, 128, 64, 5, purpose=Pass.EXPERT_BRANCHES),
    Tile(Schedule.GROUPED, 192, 128, 64, 5, purpose=Pass.EXPERT_BRANCHES_BY_K),
    Tile(Schedule.RAGGED, 192, 128, 64, 5, purpose=Pass.EXPERT_WEIGHTS),
    # Float8 and TF32 have the same bytes in a stage. Sharing loads in a cluster gains them nothing.
    _tf32(Schedule.PINGPONG, 128, 64, 32, 6),
    _tf32(Schedule.PINGPONG, 64, 64, 32, 8),
    _tf32(Schedule.PINGPONG, 64, 32, 32, 12),
    _tf32(Schedule.PINGPONG, 128, 64, 32, 6, purpose=Pass.SAVE),
    _by_rows(Schedule.PINGPONG, 128, 96, 128, 5),
    _by_rows(Schedule.PINGPONG, 128, 64, 128, 6),
    _by_rows(Schedule.PINGPONG, 64, 64, 128, 8),
    _by_blocks(Schedule.COOPERATIVE, 128, 128, 128, 4),
    _by_blocks(Schedule.COOPERATIVE, 128, 64, 128, 6),
    _by_blocks(Schedule.DECODE, 16, 64, 128, 6, ALONE + SPLIT_K),
    _by_blocks(Schedule.DECODE, 32, 64, 128, 5, ALONE + SPLIT_K[:2]),  # Eight parts were never fastest.
    _by_blocks(Schedule.DECODE, 64, 64, 128, 8, ALONE + SPLIT_K),
    _by_blocks(Schedule.COOPERATIVE, 128, 256, 128, 4, purpose=Pass.LINEAR),
    _by_blocks(Schedule.COOPERATIVE, 128, 128, 128, 6, purpose=Pass.LINEAR),
    _by_blocks(Schedule.DECODE, 32, 128, 128, 10, ALONE + SPLIT_K, purpose=Pass.LINEAR),
    _by_blocks(Schedule.DECODE, 64, 128, 128, 8, ALONE + SPLIT_K, purpose=Pass.LINEAR),
    _by_blocks(Schedule.GROUPED_COOPERATIVE, 128, 128, 128, 4, purpose=Pass.EXPERT_UP),
    _by_blocks(Schedule.GROUPED_COOPERATIVE, 128, 256, 128, 4, purpose=Pass.EXPERT_DOWN),
    _by_blocks(Schedule.GROUPED_COOPERATIVE, 128, 128, 128, 6, purpose=Pass.EXPERT_DOWN),
    # With few tokens, narrow tiles reach more SMs, and a deep pipeline reads DRAM in longer runs.
    _by_blocks(Schedule.GROUPED_COOPERATIVE, 64, 64, 128, 8, purpose=Pass.EXPERT_UP),
    _by_blocks(Schedule.GROUPED_COOPERATIVE, 64, 128, 128, 8, purpose=Pass.EXPERT_DOWN),
]
