#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "decision.h"
#include "expect.h"
#include "made_up_cards.h"

namespace {

using namespace cutlass_glu::detail;

constexpr Pass kForward = Pass::kForward;

Verdict verdict(const Extents& extents, const Device& device, Pass pass = kForward,
                const Circumstances& circumstances = {}) {
  const auto best = [&] { return best_plan(pass, extents, device); };
  return decide(pass, extents, device, -1, true, best, circumstances).verdict;
}

double cublas_teraflops(const Device& device, bool half_sums = false) {
  constexpr int64_t kSide = 32768;
  return 4e-6 * kSide * kSide * kSide /
         fallback_microseconds(kForward, {kSide, kSide, kSide}, device, true, half_sums);
}

bool is_near(double found, double wanted) { return std::abs(found / wanted - 1) < 0.15; }

// What the kernels take for granted.
void expect_sound(const Plan& plan, const Extents& extents, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  const Cluster cluster = kernel.cluster;
  const Tail tail = plan.tail;
  const int64_t tiles = ceil_div<int64_t>(extents.m, plan.tile_m * cluster.m) *
                        (ceil_div<int64_t>(extents.n, plan.tile_n * cluster.n) - tail.tile_columns) *
                        cluster.size();
  if (tail.tile_columns > 0) {
    EXPECT(kernel.schedule == Schedule::kFlexible && tail.tiles() * cluster.size() <= plan.blocks);
    EXPECT(tail.tile_m < plan.tile_m &&
           tail.tile_rows == ceil_div<int64_t>(extents.m, tail.tile_m * cluster.m));
  }
  EXPECT(plan.tile_m > 0 && plan.tile_m <= kernel.tile_m && plan.tile_n > 0 && plan.tile_n <= kernel.tile_n);
  EXPECT(plan.group_m > 0 && plan.blocks > 0 && plan.blocks % cluster.size() == 0 && tiles < INT32_MAX);
  EXPECT(int64_t{plan.tile_rows} * plan.tile_columns * cluster.size() == tiles);
  const bool may_narrow =
      (kernel.pass == kForward || kernel.pass == Pass::kLinear) && !cooperates(kernel.schedule);
  EXPECT(may_narrow || (plan.tile_m == kernel.tile_m && plan.tile_n == kernel.tile_n));
  EXPECT(std::isfinite(plan.microseconds) && plan.microseconds > 0);
  switch (kernel.schedule) {
    case Schedule::kPingpong:
    case Schedule::kCooperative:
      EXPECT(device.capability == 90 && plan.tile_m % 16 == 0 && plan.tile_n % 8 == 0);
      EXPECT(plan.blocks == std::min<int64_t>(tiles, device.sm_count));
      break;
    case Schedule::kFlexible:
      EXPECT(device.capability == 90 && plan.tile_m % 8 == 0 && cluster.n == 1 && plan.tile_n % 8 == 0);
      EXPECT(plan.blocks == std::min<int64_t>(tiles, device.sm_count));
      EXPECT(std::max(extents.m, extents.n) <= kMaxBoxedExtent);
      break;
    case Schedule::kDecode:
      EXPECT(device.capability == 90 && plan.tile_n * weight_count(kernel.pass) % 8 == 0 &&
             plan.blocks == tiles);
      EXPECT(extents.k > (cluster.k - 1) * kernel.tile_k);
      break;
    case Schedule::kGrouped:
    case Schedule::kGroupedCooperative:
    case Schedule::kRagged:
      EXPECT(extents.experts > 0);
      break;
    case Schedule::kMultistage:
      EXPECT(plan.tile_m == kernel.tile_m && plan.tile_n == kernel.tile_n && plan.blocks == tiles);
      EXPECT(kernel.stages * (kernel.tile_m + 2 * kernel.tile_n) * kernel.tile_k * 2 <
             device.shared_bytes_per_sm);
  }
}

void test_random_problems() {
  std::mt19937 generator(0);
  const auto extent = [&](double bits) {
    return static_cast<int64_t>(std::exp2(std::uniform_real_distribution<>(0, bits)(generator)));
  };
  for (const Device& device :
       {kH200, kH100Pcie, kH100Slice, kH20, part_of(kH200, 8, 2), kA100, kL4, kRtx5090, kGb10, kB200}) {
    if (device.capability < min_capability()) continue;
    for (int trial = 0; trial < 3000; ++trial) {
      const double bits = trial % 2 ? 15 : 31;
      const Extents extents{extent(bits), extent(bits), extent(bits)};
      // Every y that fits in a terabyte has a plan.
      for (const Pass pass : {kForward, Pass::kSave, Pass::kRecompute}) {
        const auto plan = best_plan(pass, extents, device);
        EXPECT(plan ? plan->kernel->pass == pass : double(extents.m) * extents.n > 0x1p39);
      }
      for (const Kernel& kernel : kernels()) {
        const Extents own{extents.m, extents.n, extents.k, 0, 0, kernel.format};
        if (const auto plan = plan_with(kernel, own, device)) expect_sound(*plan, own, device);
      }
    }
  }
}

void test_edges() {
  Device device = kA100;
  device.capability = min_capability();
  EXPECT(best_plan(kForward, {0, 64, 64}, device).value().blocks == 0);
  EXPECT(best_plan(kForward, {64, 0, 0}, device).value().blocks == 0);
  EXPECT(best_plan(kForward, {64, 64, 0}, device).value().kernel->schedule == Schedule::kMultistage);
  EXPECT(!best_plan(kForward, {64, 64, 64}, kT4));
}

// A slice of a GPU may be too small for the clusters that a whole one takes.
void test_clusters_fit_a_small_device() {
  for (int sm_count = 1; sm_count <= 16; ++sm_count) {
    Device device = kH100Slice;
    device.sm_count = sm_count;
    const Extents narrow{4, 64, 8192};
    EXPECT(best_plan(kForward, narrow, device).has_value());
    for (const Kernel& kernel : kernels()) {
      EXPECT(kernel.cluster.size() <= sm_count || !plan_with(kernel, narrow, device));
    }
  }
}

// The fusion saves a pass over y, which outweighs cuBLAS's faster mainloop only where K is short.
void test_choices_on_ampere() {
  const auto kernel_wins = [](Extents extents) {
    return best_plan(kForward, extents, kA100).value().microseconds <
           fallback_microseconds(kForward, extents, kA100);
  };
  EXPECT(kernel_wins({8192, 1280, 320}) && kernel_wins({1, 14336, 4096}));
  EXPECT(!kernel_wins({8192, 28672, 8192}));
}

void test_choices_on_hopper() {
  const auto plan = [](Extents extents, const Device& device = kH200) {
    return best_plan(kForward, extents, device).value();
  };

  // Few tokens: nearly every SM streams weights, by splitting K if N is narrow.
  for (const int64_t n : {512, 1792, 4864, 11008, 14336}) {
    const Plan decode = plan({4, n, 4096});
    EXPECT(decode.kernel->schedule == Schedule::kDecode && decode.blocks >= 80);
  }
  EXPECT(plan({4, 4864, 4096, 16}).kernel->schedule == Schedule::kPingpong);  // No other has a low-rank term.
  EXPECT(plan({4, 512, 8192}).kernel->cluster.k > 1);
  EXPECT(plan({4, 14336, 4096}).kernel->cluster.k == 1);

  // Many tokens: the tile is one that fills the last wave on this many SMs.
  for (const Device& device : {kH200, kH100Pcie}) {
    // Three waves of 88 columns are nearly as full as four of 64, and load less.
    for (const auto [width, chosen] : {std::pair{64, 88}, {80, 80}, {88, 88}, {96, 96}}) {
      const Plan full = plan({1024, int64_t{width} * device.sm_count / 2, 1024}, device);
      EXPECT(full.kernel->schedule == Schedule::kPingpong && full.tile_m == 128 && full.tile_n == chosen);
    }
  }

  for (const Extents& extents : {Extents{1, 8192, 2048}, {100, 1365, 512}, {16384, 14336, 4096}}) {
    EXPECT(plan(extents).microseconds < fallback_microseconds(kForward, extents, kH200));
  }
}

void test_rates_follow_the_name() {
  EXPECT(is_near(cublas_teraflops(kH20), 140) && is_near(cublas_teraflops(kRtxPro6000), 400));
  EXPECT(is_near(cublas_teraflops(kRtx5090), 180) && is_near(cublas_teraflops(kGb10), 100));
  const auto rate = [](const char* name, int capability) {
    return identify({name, capability, 100, 100 * kKb, 48 * kMb, 1e6, 2.0}).sm_teraflops;
  };
  EXPECT(rate("NVIDIA H20-3e", 90) == rate("NVIDIA H20", 90));
  for (const char* name : {"NVIDIA H200", "NVIDIA GH200 480GB", "NVIDIA H800", ""}) {
    EXPECT(rate(name, 90) == kH200SmTeraflops);
  }
  EXPECT(rate("NVIDIA L40S", 89) == 2 * rate("NVIDIA L40", 89));
  EXPECT(rate("NVIDIA L4", 89) == 2 * rate("NVIDIA GeForce RTX 4090", 89));
  EXPECT(rate("NVIDIA A10", 86) == 2 * rate("NVIDIA A10G", 86));
}

void test_only_whole_hoppers_count_as_timed() {
  EXPECT(kH200.is_timed && kH100Pcie.is_timed && part_of(kH200, 132, 8).is_timed);
  const Device under_mps = identify({"NVIDIA H200", 90, 118, 228 * kKb, 60 * kMb, 4.8e6, 1.98});
  for (const Device& device : {kH20, kH100Slice, under_mps, part_of(kH200, 114, 8), kA100, kB200}) {
    EXPECT(!device.is_timed);
  }
}

// With one token, both sides only read the weights.
void test_bandwidth() {
  const auto expect_both_read_at = [](const Device& device, double bytes_per_us) {
    const Extents extents{1, 28672, 8192};
    const double time = 4.0 * extents.n * extents.k / (0.85 * bytes_per_us);
    EXPECT(is_near(best_plan(kForward, extents, device).value().microseconds, time));
    EXPECT(is_near(fallback_microseconds(kForward, extents, device), time));
  };
  expect_both_read_at(kGb10, 273e3);
  expect_both_read_at(part_of(kH200, 8, 8), 8 * 64e3);
}

void test_choices_on_blackwell() {
  for (const Extents& extents : {Extents{1, 2048, 512}, {8192, 1280, 320}}) {
    EXPECT(verdict(extents, kB200) == Verdict::kSlower && verdict(extents, kGb10) == Verdict::kKernel);
    EXPECT(verdict(extents, kRtxPro6000) == Verdict::kKernel);
  }
  EXPECT(verdict({1, 11008, 4096}, kRtxPro6000) == Verdict::kTooClose);
  EXPECT(verdict({8192, 14336, 4096}, kRtxPro6000) == Verdict::kSlower);

  // Only a GeForce is faster with float16 sums.
  const Extents extents{8192, 1280, 320};
  const Circumstances half_sums{0, false, true};
  EXPECT(verdict(extents, kRtx5090) == Verdict::kKernel);
  EXPECT(verdict(extents, kRtx5090, kForward, half_sums) == Verdict::kSlower);
  EXPECT(cublas_teraflops(kRtxPro6000, true) == cublas_teraflops(kRtxPro6000));
}

void test_choices_on_an_h20() {
  // Its tensor cores would take longer over one token padded to 64 rows than its memory over the weights.
  EXPECT(best_plan(kForward, {1, 11008, 4096}, kH20).value().kernel->tile_m == 8);
  const Extents prefill{8192, 14336, 4096};
  const Plan plan = best_plan(kForward, prefill, kH20).value();
  EXPECT(plan.kernel->schedule == Schedule::kPingpong);
  EXPECT(4e-6 * prefill.m * prefill.n * prefill.k / plan.microseconds < 148);
}

void test_an_untimed_gpu_needs_a_margin() {
  Device untimed = kH200;
  untimed.is_timed = false;
  const Extents close{8192, 28672, 8192}, clear{8192, 1280, 320};
  EXPECT(verdict(close, kH200) == Verdict::kKernel && verdict(close, untimed) == Verdict::kTooClose);
  EXPECT(verdict(clear, untimed) == Verdict::kKernel);
}

void test_clusters_are_as_large_as_cuda_allows() {
  const Extents narrow{4, 64, 8192};
  for (const int sm_count : {8, 64}) {
    for (const int largest : {1, 2, 4, 8}) {
      for (const Kernel& kernel : kernels()) {
        if (kernel.pass != kForward || kernel.format != Format::kHalf) continue;
        const bool has_plan = plan_with(kernel, narrow, part_of(kH200, sm_count, largest)).has_value();
        EXPECT(has_plan == (kernel.cluster.size() <= largest));
      }
    }
  }
}

void test_a_long_k_is_left_to_the_fallback() {
  for (const Pass pass : {kForward, Pass::kSave, Pass::kRecompute, Pass::kDown}) {
    EXPECT(verdict({1024, 1024, kMaxAccurateK}, kH200, pass) != Verdict::kInaccurate);
    EXPECT(verdict({1024, 1024, kMaxAccurateK, 16}, kH200, pass) == Verdict::kInaccurate);
    EXPECT(verdict({1024, 1024, 1 << 17}, kH200, pass) == Verdict::kInaccurate);
  }
}

void test_each_format_has_its_own_kernels() {
  const auto kernel = [](Format format, int64_t k, bool feeds_float8 = false) {
    return *best_plan(kForward, {8192, 8192, k, 0, 0, format, feeds_float8}, kH200).value().kernel;
  };
  EXPECT(kernel(Format::kTf32, 4096).format == Format::kTf32);
  EXPECT(kernel(Format::kFloat8Blocks, 4096).format == Format::kFloat8Blocks);
  EXPECT(kernel(Format::kFloat8Rows, kMaxWholeK).format == Format::kFloat8Rows);
  EXPECT(kernel(Format::kFloat8Rows, kMaxWholeK + 1).format == Format::kFloat8Blocks);
  EXPECT(can_round_y(kernel(Format::kFloat8Blocks, 4096, true)));
  for (const Format format : {Format::kTf32, Format::kFloat8Rows})
    EXPECT(!best_plan(kForward, {64, 64, 64, 0, 0, format}, kL4) &&
           !best_plan(kForward, {64, 64, 64, 16, 0, format}, kH200));
  EXPECT(verdict({1, 8192, 4096, 0, 0, Format::kTf32}, kH200) == Verdict::kInaccurate);
}

}  // namespace

int main() {
  test_random_problems();
  test_edges();
  test_rates_follow_the_name();
  test_only_whole_hoppers_count_as_timed();
  if (min_capability() == kA100.capability) {
    test_choices_on_ampere();
    test_choices_on_blackwell();
    test_bandwidth();
  }
  if (kernels().front().schedule == Schedule::kPingpong) {
    test_clusters_fit_a_small_device();
    test_clusters_are_as_large_as_cuda_allows();
    test_choices_on_hopper();
    test_choices_on_an_h20();
    test_each_format_has_its_own_kernels();
    test_an_untimed_gpu_needs_a_margin();
    test_a_long_k_is_left_to_the_fallback();
  }
  return failures > 0;
}
