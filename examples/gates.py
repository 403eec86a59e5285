"""Gates of your own:  python examples/gates.py"""

import torch
import torch.nn.functional as F

import cutlass_glu


@cutlass_glu.gate
def clamped_swiglu(gate, value):
    """gpt-oss's gate. The built-in kernels take this formula, so it needs no compiling."""
    gate = torch.clamp(gate, max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (torch.clamp(value, min=-7.0, max=7.0) + 1)


@cutlass_glu.gate
def squared_relu_glu(gate, value):
    return gate.relu() ** 2 * value


@cutlass_glu.gate
def quick_gelu_glu(gate, value):
    return gate * torch.sigmoid(1.702 * gate) * value


@cutlass_glu.gate
def mish_glu(gate, value):
    return gate * torch.tanh(F.softplus(gate)) * value


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, w, v = (torch.randn(512, 256, device=device, dtype=torch.bfloat16) / scale for scale in (1, 16, 16))
    y = cutlass_glu.glu(x, w, v, activation=clamped_swiglu)
    exact = clamped_swiglu(x.double() @ w.double().T, x.double() @ v.double().T)
    print(f"{clamped_swiglu.name}: relative error {(y - exact).norm() / exact.norm():.4f}")
