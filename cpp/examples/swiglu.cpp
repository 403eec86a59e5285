// Runs one SwiGLU layer in bfloat16, and checks every output against the formula in double precision.
// With the argument clamped_swiglu it runs that gate, in a library built with the gates of examples/gates.py.
#include "helpers.h"

double swiglu(double gate, double value) { return gate / (1 + std::exp(-gate)) * value; }

double clamped_swiglu(double gate, double value) {
  return swiglu(1.702 * std::min(gate, 7.0), std::clamp(value, -7.0, 7.0) + 1) / 1.702;
}

int main(int count, char** arguments) {
  skip_without_gpu();
  const int m = 300, n = 520, k = 256;
  const float scale = 1 / std::sqrt(float(k));
  const Values x = random_values(m * k, 1), w = random_values(n * k, scale), v = random_values(n * k, scale);
  const Values b = random_values(n, 4), c = random_values(n, 1);

  cutlass_glu::ForwardArgs args;
  args.dtype = cutlass_glu::DataType::kBFloat16;
  args.activation = count > 1 ? arguments[1] : "silu";
  args.m = m, args.n = n, args.k = k;
  args.x = to_device(x), args.w = to_device(w), args.v = to_device(v);
  args.b = to_device(b), args.c = to_device(c), args.y = new_result(m * n);

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  check(cutlass_glu::forward(args, stream));
  const Values y = to_host(args.y, m * n);

  int wrong = 0;
  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < n; ++column) {
      double gate = float(b[column]), value = float(c[column]);
      for (int i = 0; i < k; ++i) {
        gate += double(float(x[row * k + i])) * float(w[column * k + i]);
        value += double(float(x[row * k + i])) * float(v[column * k + i]);
      }
      wrong += is_wrong(y[row * n + column], (count > 1 ? clamped_swiglu : swiglu)(gate, value));
    }
  }
  std::printf("%d of %d outputs are wrong\n", wrong, m * n);
  return wrong > 0;
}
