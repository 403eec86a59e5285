"""Quantises a language model's MLPs with torchao, and compares its perplexity patched and unpatched.

python examples/float8.py TEXT_FILE [--model NAME_OR_FOLDER] [--scales row|tensor|block]

It needs a Hopper GPU. It fails if the two differ by over 1%, or if none of our kernels ran.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.profiler import ProfilerActivity, profile
from torchao.quantization import (
    Float8DynamicActivationFloat8WeightConfig,
    PerBlock,
    PerRow,
    PerTensor,
    quantize_,
)

import cutlass_glu

SCALES = {"row": PerRow(), "tensor": PerTensor(), "block": [PerBlock([1, 128]), PerBlock([128, 128])]}
WINDOW, BATCH = 256, 8


def load(name: str, device: str) -> Any:
    is_seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.bfloat16).to(device).eval()


def quantise_mlps(model: Any, scales: str) -> None:
    blocks = tuple(f"{name}." for name in cutlass_glu.patch(model).patched)
    cutlass_glu.unpatch(model)
    config = Float8DynamicActivationFloat8WeightConfig(granularity=SCALES[scales], set_inductor_config=False)
    quantize_(model, config, lambda one, name: isinstance(one, torch.nn.Linear) and name.startswith(blocks))


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """An encoder-decoder model reads the first half of each window, and predicts the second."""
    total = 0.0
    for batch in windows.split(BATCH):
        if model.config.is_encoder_decoder:
            given, labels = (half.contiguous() for half in batch.chunk(2, 1))
            logits = model(given, labels=labels).logits
        else:
            logits, labels = model(batch).logits[:, :-1], batch[:, 1:]
        total += len(batch) * torch.nn.functional.cross_entropy(logits.float().mT, labels).item()
    return math.exp(total / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scales", choices=SCALES, default="row")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, since torchao quantises on no other device")

    ids = transformers.AutoTokenizer.from_pretrained(options.model)(options.text.read_text()).input_ids
    if len(ids) < WINDOW:
        sys.exit(f"{options.text} has {len(ids)} tokens; expected at least {WINDOW}")
    windows = torch.tensor(ids[: len(ids) // WINDOW * WINDOW], device="cuda").view(-1, WINDOW)
    model = load(options.model, "cuda")
    original = perplexity(model, windows)
    quantise_mlps(model, options.scales)
    unpatched = perplexity(model, windows)

    print(cutlass_glu.patch(model))
    # Under this backend, a block that would run unfused raises.
    with cutlass_glu.backend("dual_gemm"):
        patched = perplexity(model, windows)
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            perplexity(model, windows[:BATCH])
    launches = sum("dual_gemm_kernel" in event.name for event in profiler.events())

    change = patched / unpatched - 1
    print(
        f"perplexity of {windows.numel()} tokens: bfloat16 {original:.3f}, float8 {unpatched:.3f}", end=", "
    )
    print(
        f"float8 and patched {patched:.3f} ({change:+.2%}); {launches} launches of our kernels in one batch"
    )
    if not (abs(change) <= 0.01 and launches):
        sys.exit("failed")


if __name__ == "__main__":
    main()
