from collections.abc import Sequence

BUILD: str
MAX_EXTENT: int
MIN_CAPABILITY: int
GATES: list[str]
KERNELS: list[str]
KERNEL_PASSES: list[int]

class Device:
    capability: int
    def __init__(
        self,
        capability: int,
        sm_count: int,
        shared_bytes_per_sm: int,
        l2_bytes: int,
        memory_bytes_per_us: float,
    ) -> None: ...

class Plan:
    kernel: str
    microseconds: float

def describe_device(index: int, /) -> Device: ...
def plan(purpose: int, m: int, n: int, k: int, rank: int, device: Device, kernel: int, /) -> Plan | None: ...
def fallback_microseconds(
    purpose: int, m: int, n: int, k: int, rank: int, device: Device, aligned: bool, /
) -> float: ...
def copy_microseconds(elements: int, transposes: bool, device: Device, /) -> float: ...
def is_loadable(address: int, sizes: Sequence[int], strides: Sequence[int], /) -> bool: ...
