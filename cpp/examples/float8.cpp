// Runs one SwiGLU layer whose merged weight is float8, with a scale for each 128 x 128 block. It checks the
// result against the formula in double precision.
#include <cuda_fp8.h>

#include "helpers.h"

int main() {
  skip_without_gpu();
  const int m = 300, n = 512, k = 384, block = 128;
  const Values x = random_values(m * k, 1), drawn = random_values(2 * n * k, 100);

  // As a checkpoint holds them: numbers up to 448, and the scales that multiply them.
  std::vector<__nv_fp8_e4m3> w(drawn.size());
  std::transform(drawn.begin(), drawn.end(), w.begin(), [](float value) { return __nv_fp8_e4m3(value); });
  std::vector<float> scales(2 * n / block * k / block);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = (1 + i % 5) / (300 * std::sqrt(float(k)));

  cutlass_glu::ForwardArgs args;
  args.layout = cutlass_glu::Layout::kGateFirst;
  args.m = m, args.n = n, args.k = k;
  args.x = to_device(x), args.w = to_device(w), args.y = new_result(m * n);
  args.w_scales.data = to_device(scales), args.w_scales.scaling = cutlass_glu::Scaling::kBlock;
  check(cutlass_glu::workspace_size(args, &args.workspace_bytes));
  check(cudaMalloc(&args.workspace, args.workspace_bytes));
  if (cutlass_glu::check_support(args) == cutlass_glu::Status::kUnsupportedDevice)
    skip(cutlass_glu::last_error_message());
  check(cutlass_glu::forward(args, nullptr));
  const Values y = to_host(args.y, m * n);

  const auto branch = [&](int token, int row) {
    double sum = 0;
    for (int i = 0; i < k; ++i) {
      const double scale = scales[row / block * (k / block) + i / block];
      sum += float(x[token * k + i]) * float(w[row * k + i]) * scale;
    }
    return sum;
  };
  double error = 0, size = 0;
  for (int i = 0; i < m * n; ++i) {
    const double gate = branch(i / n, i % n), exact = gate / (1 + std::exp(-gate)) * branch(i / n, n + i % n);
    error += std::pow(float(y[i]) - exact, 2), size += exact * exact;
  }
  // Rounding x to float8 alone costs nearly 4%.
  const double relative = std::sqrt(error / size);
  std::printf("the relative error is %.4f\n", relative);
  return !(relative < 0.042);
}
