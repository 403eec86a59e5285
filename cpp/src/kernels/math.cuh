// The functions that gates and their derivatives call (`SlopeOps` in _codegen/derivatives.py), in two
// precisions.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/functional.h>

namespace cutlass_glu::detail {

// Stands for an absent bias. Adding -0 changes no value, so it compiles to nothing.
constexpr float kNoBias = -0.0f;

// y, and its derivative with respect to each branch.
template <class T>
struct Slopes {
  T y, gate, value;
};

template <class T>
struct ExactMath {
  using Scalar = T;
  // Keeps a NaN, where fmax would drop it.
  CUTLASS_DEVICE static T relu(T x) { return cutlass::maximum<T, true>{}(x, T(0)); }
  CUTLASS_DEVICE static T tanh(T x) { return ::tanh(x); }
  CUTLASS_DEVICE static T sigmoid(T x) { return T(1) / (T(1) + ::exp(-x)); }
  CUTLASS_DEVICE static T normal_cdf(T x) { return T(0.5) * ::erfc(x * T(-0.7071067811865476)); }
  CUTLASS_DEVICE static T saturated(T x, T) { return x; }
  CUTLASS_DEVICE static T step(T x) { return x > T(0) ? T(1) : T(0); }
  CUTLASS_DEVICE static T normal_pdf(T x) { return T(0.3989422804014327) * ::exp(T(-0.5) * x * x); }
  CUTLASS_DEVICE static T at_most(T x, T limit) { return cutlass::minimum<T, true>{}(x, limit); }
};

// For 16-bit outputs: one special-function instruction each.
struct FastMath : ExactMath<float> {
  CUTLASS_DEVICE static float tanh(float x) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  CUTLASS_DEVICE static float sigmoid(float x) { return fmaf(0.5f, tanh(0.5f * x), 0.5f); }

  // (1 + tanh(x p(x^2))) / 2, with p a minimax fit that keeps x * cdf(x) within 3.1e-6. p is positive
  // everywhere, so tanh saturates to the right side with no clamp, even where x^2 overflows.
  CUTLASS_DEVICE static float normal_cdf(float x) {
    const float square = x * x;
    float p = fmaf(1.12890314e-6f, square, -3.08191920e-5f);
    p = fmaf(p, square, -1.23032369e-4f);
    p = fmaf(p, square, 3.64636742e-2f);
    p = fmaf(p, square, 7.97832370e-1f);
    return fmaf(0.5f, tanh(x * p), 0.5f);
  }

  CUTLASS_DEVICE static float normal_pdf(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(fmaf(x * x, -0.72134752f, -1.32574806f)));
    return result;
  }
};

}  // namespace cutlass_glu::detail
