from collections.abc import Sequence
from enum import Enum

INTERFACE: int
BUILD: str
CUTLASS_VERSION: str
TENSOR_MAP_ALIGNMENT: int
MAX_EXTENT: int
MAX_EXPERTS: int
MAX_EXPERT_EXTENT: int
MAX_PAIRS: int
MAX_GATHERED_BYTES: int
MAX_ACCURATE_K: int
MIN_CAPABILITY: int
GATES: list[str]
KERNELS: list[str]
KERNEL_PASSES: list[int]
KERNEL_FORMATS: list[int]

class Device:
    capability: int
    sm_count: int
    is_timed: bool
    largest_cluster: int
    refusals: dict[str, str]
    def __init__(
        self,
        capability: int,
        sm_count: int,
        shared_bytes_per_sm: int,
        l2_bytes: int,
        memory_bytes_per_us: float,
        name: str = "",
        sm_gigahertz: float = 2.0,
    ) -> None: ...

class Plan:
    kernel: str
    microseconds: float

class Verdict(Enum):
    KERNEL = 0
    NO_PLAN = 1
    INACCURATE = 2
    SLOWER = 3
    TOO_CLOSE = 4

class Decision:
    plan: Plan | None
    verdict: Verdict
    takes_kernel: bool

class MissingKernel:
    gate: int
    device: int
    name: str
    scalar: int
    params_bytes: int
    shared_bytes: int

def take_missing_kernel() -> MissingKernel | None: ...
def load_kernel(kernel: MissingKernel, cubin: bytes, /) -> None: ...
def describe_device(index: int, /) -> Device: ...
def describe_stream(index: int, stream: int, /) -> Device | None: ...
def allow_half_sums(allows: bool, /) -> None: ...
def decide(
    purpose: int,
    extents: tuple[int, int, int, int],
    device: Device,
    kernel: int,
    only_if_faster: bool = False,
    copy_microseconds: float = 0.0,
    slow_for_cublas: bool = False,
    half_sums: bool = False,
    experts: int = 0,
    format: int = 0,
    feeds_float8: bool = False,
) -> Decision: ...
def copy_microseconds(elements: int, transposes: bool, device: Device, /) -> float: ...
def is_loadable(
    address: int, sizes: Sequence[int], strides: Sequence[int], element_bytes: int, /
) -> bool: ...
def expert_order(
    address: int, sizes: Sequence[int], strides: Sequence[int], layout: int, element_bytes: int, /
) -> int | None: ...
def add_limits(limits: Sequence[float]) -> int: ...
