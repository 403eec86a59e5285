// Runs a forward that keeps its branches, then the gate's backward, and checks both in double precision.
#include "helpers.h"

int main() {
  skip_without_gpu();
  const int m = 300, n = 523, k = 256;
  const float scale = 1 / std::sqrt(float(k));
  const Values x = random_values(m * k, 1), w = random_values(2 * n * k, scale), dy = random_values(m * n, 1);

  cutlass_glu::ForwardArgs forward;
  forward.layout = cutlass_glu::Layout::kGateFirst;
  forward.m = m, forward.n = n, forward.k = k;
  forward.x = to_device(x), forward.w = to_device(w);
  forward.y = new_result(m * n), forward.gate = new_result(m * n), forward.value = new_result(m * n);
  check(cutlass_glu::forward(forward, nullptr));
  const Values y = to_host(forward.y, m * n);
  const Values gates = to_host(forward.gate, m * n), values = to_host(forward.value, m * n);

  int wrong = 0;
  for (int i = 0; i < m * n; ++i) {
    double gate = 0, value = 0;
    for (int j = 0; j < k; ++j) {
      gate += double(float(x[i / n * k + j])) * float(w[i % n * k + j]);
      value += double(float(x[i / n * k + j])) * float(w[(n + i % n) * k + j]);
    }
    wrong += is_wrong(gates[i], gate) + is_wrong(values[i], value);
    wrong += is_wrong(y[i], gate / (1 + std::exp(-gate)) * value);
  }

  // The bias sums are faster with a workspace, and right without one.
  for (const bool has_workspace : {true, false}) {
    cutlass_glu::GateBackwardArgs backward;
    backward.m = m, backward.n = n;
    backward.dy = to_device(dy), backward.gate = forward.gate, backward.value = forward.value;
    // Side by side, as in w, so that one GEMM each would give dx and dw.
    auto* gradients = static_cast<__nv_bfloat16*>(new_result(m * 2 * n));
    backward.d_gate = gradients, backward.d_value = gradients + n;
    backward.d_gate_stride = backward.d_value_stride = 2 * n;
    backward.db = new_result(n), backward.dc = new_result(n);
    if (has_workspace) {
      check(cutlass_glu::gate_backward_workspace_size(backward, &backward.workspace_bytes));
      check(cudaMalloc(&backward.workspace, backward.workspace_bytes));
    }
    check(cutlass_glu::gate_backward(backward, nullptr));

    const Values found = to_host(gradients, m * 2 * n);
    const Values db = to_host(backward.db, n), dc = to_host(backward.dc, n);
    for (int column = 0; column < n; ++column) {
      double gate_sum = 0, value_sum = 0;
      for (int row = 0; row < m; ++row) {
        const int i = row * n + column;
        const double gate = float(gates[i]), sigmoid = 1 / (1 + std::exp(-gate));
        const double d_gate = float(dy[i]) * sigmoid * (1 + gate * (1 - sigmoid)) * float(values[i]);
        const double d_value = float(dy[i]) * gate * sigmoid;
        wrong += is_wrong(found[i + row * n], d_gate) + is_wrong(found[i + row * n + n], d_value);
        gate_sum += d_gate, value_sum += d_value;
      }
      wrong += is_wrong(db[column], gate_sum) + is_wrong(dc[column], value_sum);
    }
  }
  std::printf("%d results are wrong\n", wrong);
  return wrong > 0;
}
