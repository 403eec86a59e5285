"""The shapes that `bench` times."""

import math
import random
from dataclasses import dataclass, replace

from .quantising import Scales

SKEW = 0.3  # Of 128 experts, the busiest then gets about three times the mean.


@dataclass(frozen=True)
class Case:
    suite: str
    source: str
    m: int
    k: int
    n: int
    activation: str = "silu"
    bias: bool = False
    training: bool = False
    experts: int = 0  # With experts, m counts tokens and n is one expert's width.
    top_k: int = 0
    skew: float = 0.0
    float8: Scales | None = None
    tf32: bool = False  # The tensors are then float32, whatever dtype the other cases have.

    def rows(self) -> int:
        """With experts, one for each (token, choice) pair."""
        return self.m * max(self.top_k, 1)

    def sizes(self) -> dict[str, int]:
        routing = {"E": self.experts, "top-k": self.top_k} if self.experts else {}
        return {"M": self.m, "K": self.k, "N": self.n} | routing


def expert_case(
    suite: str, source: str, m: int, k: int, n: int, experts: int, top_k: int, *, training: bool = False
) -> Case:
    if top_k > experts:
        raise ValueError(f"top-k is {top_k}; expected at most the number of experts, {experts}")
    return Case(suite, source, m, k, n, training=training, experts=experts, top_k=top_k, skew=SKEW)


_PLAIN_CASES = [
    Case("diffusion", "Stable Diffusion, 1280 wide", 512, 1280, 5120, "fast_gelu", bias=True),
    Case("diffusion", "Stable Diffusion, 640 wide", 2048, 640, 2560, "fast_gelu", bias=True),
    Case("diffusion", "Stable Diffusion, 320 wide", 8192, 320, 1280, "fast_gelu", bias=True),
    Case("diffusion", "Stable Diffusion, large batch", 5120, 1280, 5120, "fast_gelu", bias=True),
    Case("prefill", "7-8B language model", 8192, 4096, 14336),
    Case("prefill", "7-8B language model", 2048, 4096, 14336),
    Case("prefill", "1B language model", 4096, 2048, 8192),
    Case("prefill", "0.5B language model", 4096, 896, 4864),
    Case("decode", "7-8B language model", 1, 4096, 14336),
    Case("decode", "7-8B language model", 16, 4096, 14336),
    Case("decode", "7-8B language model", 128, 4096, 14336),
    Case("decode", "1B language model", 8, 2048, 8192),
    Case("batch", "7-8B language model", 136, 4096, 14336),
    Case("batch", "7-8B language model", 192, 4096, 14336),
    Case("batch", "7-8B language model", 272, 4096, 14336),
    Case("batch", "1B language model", 160, 2048, 8192),
    Case("odd", "Qwen2.5-VL vision", 4096, 1280, 3420, bias=True),
    Case("odd", "EVA02-L", 4096, 1024, 2730, bias=True),
    Case("odd", "1B Llama", 4096, 2048, 5461),
    Case("training", "7-8B language model", 8192, 4096, 14336, training=True),
    Case("training", "1B language model", 8192, 2048, 8192, training=True),
    Case("training", "0.5B language model", 8192, 896, 4864, training=True),
    Case("training-odd", "1B Llama", 4096, 2048, 5461, training=True),
    expert_case("experts-decode", "Qwen3-30B-A3B", 1, 2048, 768, 128, 8),
    expert_case("experts-decode", "Qwen3-30B-A3B", 16, 2048, 768, 128, 8),
    expert_case("experts-decode", "Qwen3-30B-A3B", 128, 2048, 768, 128, 8),
    expert_case("experts-decode", "Qwen3.5-35B-A3B", 8, 2048, 512, 256, 8),
    expert_case("experts-decode", "Mixtral 8x7B", 4, 4096, 14336, 8, 2),
    expert_case("experts-prefill", "Qwen3-30B-A3B", 1024, 2048, 768, 128, 8),
    expert_case("experts-prefill", "Qwen3-30B-A3B", 4096, 2048, 768, 128, 8),
    expert_case("experts-prefill", "Qwen3-30B-A3B", 16384, 2048, 768, 128, 8),
    expert_case("experts-prefill", "Qwen3.5-35B-A3B", 8192, 2048, 512, 256, 8),
    expert_case("experts-prefill", "Mixtral 8x7B", 512, 4096, 14336, 8, 2),
    expert_case("experts-prefill", "Mixtral 8x7B", 4096, 4096, 14336, 8, 2),
    expert_case("experts-training", "Qwen3-30B-A3B", 4096, 2048, 768, 128, 8, training=True),
    expert_case("experts-training", "Qwen3-30B-A3B", 16384, 2048, 768, 128, 8, training=True),
    expert_case("experts-training", "OLMoE", 8192, 2048, 1024, 64, 8, training=True),
]


def _rows_of(suite: str) -> list[Case]:
    return [case for case in _PLAIN_CASES if case.suite == suite]


_FLOAT8_SHAPES = [
    Case("prefill", "7-8B language model", 8192, 4096, 14336),
    Case("prefill", "7-8B language model", 2048, 4096, 14336),
    Case("prefill", "1B language model", 4096, 2048, 8192),
    Case("prefill", "0.6B language model", 4096, 1024, 3072),
    Case("decode", "7-8B language model", 4, 4096, 14336),
    Case("decode", "7-8B language model", 16, 4096, 14336),
    Case("decode", "7-8B language model", 128, 4096, 14336),
    Case("decode", "1B language model", 8, 2048, 8192),
]

CASES = [
    *_PLAIN_CASES,
    *(replace(case, suite=f"float8-blocks-{case.suite}", float8="blocks") for case in _FLOAT8_SHAPES),
    *(replace(case, suite=f"float8-rows-{case.suite}", float8="rows") for case in _FLOAT8_SHAPES),
    *(
        replace(case, suite=f"float8-{case.suite}", float8="blocks")
        for case in _rows_of("experts-decode") + _rows_of("experts-prefill")
    ),
    *(replace(case, suite="tf32", tf32=True) for case in _rows_of("diffusion")),
]
SUITES = tuple(dict.fromkeys(case.suite for case in CASES))

# (K, N) of gated layers in public language, vision and diffusion models.
_LAYERS = [
    (320, 1280), (512, 1024), (576, 1536), (640, 2560), (768, 1152), (768, 2048), (896, 4864), (960, 2560),
    (1024, 2730), (1024, 2816), (1024, 3072), (1152, 6912), (1280, 3420), (1280, 5120), (1536, 4096),
    (1536, 8960), (2048, 5632), (2048, 8192), (2048, 11008), (2304, 9216), (2560, 9728), (3072, 8192),
    (3584, 18944), (4096, 11008), (4096, 14336), (5120, 13824), (5120, 27648), (7168, 2048), (8192, 28672),
]  # fmt: skip

# (K, N, E, top-k) of public mixtures of experts, or of the share that one GPU holds.
_EXPERT_LAYERS = [
    (1024, 512, 32, 8), (1536, 512, 40, 8), (2048, 512, 512, 10), (2048, 768, 128, 8), (2048, 1024, 64, 8),
    (2048, 1408, 60, 4), (2048, 1408, 64, 6), (2048, 1792, 32, 4), (2560, 1536, 64, 6), (2880, 2880, 32, 4),
    (4096, 1408, 128, 8), (4096, 1536, 128, 8), (4096, 6400, 16, 2), (4096, 14336, 8, 2), (5120, 8192, 16, 1),
    (7168, 256, 256, 8), (7168, 2048, 32, 8),
]  # fmt: skip


def _random_m(generator: random.Random) -> int:
    return round(math.exp(generator.uniform(0, math.log(16384))))


def random_expert_cases(count: int, seed: int) -> list[Case]:
    """M is log-uniform from 1 to 16384, the other sizes are a real layer's, and the skew is up to 1."""
    generator = random.Random(seed)
    cases = []
    for _ in range(count):
        sizes = _random_m(generator), *generator.choice(_EXPERT_LAYERS)
        case = expert_case("experts-random", f"seed {seed}", *sizes)
        cases.append(replace(case, skew=round(generator.random(), 2)))
    return cases


def random_cases(count: int, seed: int) -> list[Case]:
    """M is log-uniform from 1 to 16384. K and N are a real layer's, whole or as a tensor-parallel shard."""
    generator = random.Random(seed)
    cases = []
    for _ in range(count):
        m = _random_m(generator)
        k, n = generator.choice(_LAYERS)
        shards = generator.choice([ways for ways in (1, 1, 2, 4, 8) if n % ways == 0 and n // ways >= 256])
        cases.append(Case("random", f"seed {seed}", m, k, n // shards))
    return cases
