#pragma once

#include "kernels/math.cuh"

namespace cutlass_glu::detail {

// For 16-bit outputs: one or two special-function instructions each, and no branch.
struct FastMath : ExactMath<float> {
  CUTLASS_DEVICE static float tanh(float x) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  // Not by 1 + tanh, which cancels far below zero, where a large value would show the error.
  CUTLASS_DEVICE static float sigmoid(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + result));
    return result;
  }

  // (1 + tanh(x p(x^2))) / 2, with p a minimax fit that keeps x * cdf(x) within 3.1e-6. p is positive
  // everywhere, so tanh saturates to the right side with no clamp, even where x^2 overflows.
  CUTLASS_DEVICE static float normal_cdf(float x) { return fmaf(0.5f, tanh(cdf_argument(x)), 0.5f); }

  CUTLASS_DEVICE static float cdf_argument(float x) {
    const float square = x * x;
    float p = fmaf(1.12890314e-6f, square, -3.08191920e-5f);
    p = fmaf(p, square, -1.23032369e-4f);
    p = fmaf(p, square, 3.64636742e-2f);
    p = fmaf(p, square, 7.97832370e-1f);
    return x * p;
  }

  CUTLASS_DEVICE static float normal_pdf(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(fmaf(x * x, -0.72134752f, -1.32574806f)));
    return result;
  }

  // A user's gate may take the logarithm or the reciprocal of anything. So the rest keep their relative
  // accuracy where the result is tiny, as normal_cdf does not. log alone is good only to 4e-7 around x = 1,
  // which is a few times what the rounding of x has cost already.
  CUTLASS_DEVICE static float logistic(float x) { return sigmoid(x); }

  CUTLASS_DEVICE static float divide(float a, float b) {
    float result;
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
  }

  CUTLASS_DEVICE static float sqrt(float x) {
    float result;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  CUTLASS_DEVICE static float any_tanh(float x) { return tanh(x); }
  CUTLASS_DEVICE static float exp(float x) { return __expf(x); }
  CUTLASS_DEVICE static float log(float x) { return __logf(x); }

  CUTLASS_DEVICE static float log1p(float x) {
    const float series = x * fmaf(x, fmaf(x, 1.0f / 3, -0.5f), 1.0f), direct = log(1.0f + x);
    return fabsf(x) < 0x1p-5f ? series : direct;
  }
};

// For float32 outputs of TF32 products. The 11 bits of tanh.approx would show in them.
struct Tf32Math : FastMath {
  CUTLASS_DEVICE static float tanh(float x) { return fmaf(2.0f, sigmoid(2.0f * x), -1.0f); }
  CUTLASS_DEVICE static float normal_cdf(float x) { return sigmoid(2.0f * cdf_argument(x)); }
  CUTLASS_DEVICE static float any_tanh(float x) { return ::tanhf(x); }
};

}  // namespace cutlass_glu::detail
