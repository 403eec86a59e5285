// Runs one SwiGLU layer in bfloat16, and checks every output against the formula in double precision.
#include <cuda_bf16.h>
#include <cuda_runtime_api.h>
#include <cutlass_glu/glu.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

using Values = std::vector<__nv_bfloat16>;

void check(cudaError_t result) {
  if (result == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(result));
  std::exit(1);
}

Values random_values(int count, float deviation) {
  static std::mt19937 generator(0);
  std::normal_distribution<float> normal(0, deviation);
  Values values(count);
  for (auto& value : values) value = __float2bfloat16(normal(generator));
  return values;
}

void* to_device(const Values& values) {
  void* copy = nullptr;
  check(cudaMalloc(&copy, values.size() * sizeof(values[0])));
  check(cudaMemcpy(copy, values.data(), values.size() * sizeof(values[0]), cudaMemcpyHostToDevice));
  return copy;
}

}  // namespace

int main() {
  if (int devices = 0; cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::puts("skipped: there is no CUDA GPU");
    return 77;
  }

  const int m = 300, n = 520, k = 256;
  const float scale = 1 / std::sqrt(float(k));
  const Values x = random_values(m * k, 1), w = random_values(n * k, scale), v = random_values(n * k, scale);
  const Values b = random_values(n, 1), c = random_values(n, 1);
  Values y(m * n, __float2bfloat16(NAN));

  cutlass_glu::ForwardArgs args;
  args.dtype = cutlass_glu::DataType::kBFloat16;
  args.activation = "silu";
  args.m = m, args.n = n, args.k = k;
  args.x = to_device(x), args.w = to_device(w), args.v = to_device(v);
  args.b = to_device(b), args.c = to_device(c), args.y = to_device(y);

  cudaStream_t stream;
  check(cudaStreamCreate(&stream));
  if (const auto status = cutlass_glu::forward(args, stream); status != cutlass_glu::Status::kSuccess) {
    std::fprintf(stderr, "%s: %s\n", cutlass_glu::status_message(status), cutlass_glu::last_error_message());
    return 1;
  }
  check(cudaMemcpyAsync(y.data(), args.y, y.size() * sizeof(y[0]), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));

  int wrong = 0;
  for (int row = 0; row < m; ++row) {
    for (int column = 0; column < n; ++column) {
      double gate = float(b[column]), value = float(c[column]);
      for (int i = 0; i < k; ++i) {
        gate += double(float(x[row * k + i])) * float(w[column * k + i]);
        value += double(float(x[row * k + i])) * float(v[column * k + i]);
      }
      const double exact = gate / (1 + std::exp(-gate)) * value;
      const double tolerance = std::max(std::abs(exact) / 128, 1e-4);  // One ulp.
      wrong += !(std::abs(float(y[row * n + column]) - exact) <= tolerance);
    }
  }
  std::printf("%d of %d outputs are wrong\n", wrong, m * n);
  return wrong > 0;
}
