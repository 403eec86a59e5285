#include "planner.h"

#include <algorithm>
#include <utility>

#include "cost_model.h"

namespace cutlass_glu::detail {
namespace {

// Tile indices are ints, and a persistent block steps past the last by up to two grids.
constexpr int64_t kMaxBlocks = INT32_MAX / 2;

// With more tokens, tiles of 128 pad too little for a flexible kernel to gain.
constexpr int64_t kLargestBatch = 1152;

bool takes_format(const Kernel& kernel, const Extents& extents) {
  if (kernel.format == Format::kFloat8Blocks) return is_float8(extents.format);
  return kernel.format == extents.format && (kernel.format != Format::kFloat8Rows || extents.k <= kMaxWholeK);
}

bool can_run(const Kernel& kernel, const Extents& extents, const Device& device) {
  if (!takes_format(kernel, extents)) return false;
  if (device.capability < kernel.min_capability || device.capability > kernel.max_capability) return false;
  if (device.refuses(kernel.name) || resident_clusters(kernel, device) == 0) return false;
  const bool takes_low_rank =
      kernel.schedule == Schedule::kPingpong || kernel.schedule == Schedule::kFlexible;
  if (extents.rank > 0 && (!takes_low_rank || kernel.format != Format::kHalf)) return false;
  if (is_grouped(kernel.pass)) {
    return extents.experts > 0 && extents.experts <= kMaxExperts && extents.m <= kMaxBoxedExtent &&
           extents.k > 0 && std::max(extents.n, extents.k) <= kMaxExpertExtent;
  }
  const bool uses_tma = kernel.schedule != Schedule::kMultistage;
  const bool is_plain = kernel.pass == Pass::kForward && kernel.format == Format::kHalf &&
                        kernel.schedule != Schedule::kFlexible;
  if (uses_tma && !is_plain && std::max(extents.m, extents.n) > kMaxBoxedExtent) return false;
  // A tensor map cannot be empty, and each block of a split needs a part of K.
  return !uses_tma || extents.m == 0 || extents.n == 0 ||
         ceil_div<int64_t>(extents.k, kernel.tile_k) >= kernel.cluster.k;
}

// Equal shares of M, in whole blocks of 16 rows where warps store them so.
int used_rows(const Kernel& kernel, int64_t m, int64_t tile_rows) {
  if (kernel.schedule == Schedule::kMultistage) return kernel.tile_m;
  const int step = kernel.schedule == Schedule::kDecode ? 1 : kernel.schedule == Schedule::kFlexible ? 8 : 16;
  return round_up<int64_t>(ceil_div(m, tile_rows * kernel.cluster.m), step);
}

// Where the job is to stream the weights, every SM should get an equal share of them.
int used_columns(const Kernel& kernel, int64_t n, int64_t tile_rows, const Device& device) {
  const bool decodes = kernel.schedule == Schedule::kDecode;
  if (kernel.schedule == Schedule::kMultistage || (!decodes && tile_rows > 1)) return kernel.tile_n;
  const int64_t tiles = tile_rows * ceil_div<int64_t>(n, kernel.tile_n * kernel.cluster.n);
  const int64_t one_each = clusters_across(kernel, device);
  const int64_t slots = tiles <= one_each ? one_each : round_up(tiles, resident_clusters(kernel, device));
  const int64_t share = ceil_div(n, slots / tile_rows * kernel.cluster.n);
  // Below these widths, each block's own copy of x costs more than the balance gains.
  const int boxes_across = 2 / weight_count(kernel.pass);
  return decodes ? std::max<int64_t>(round_up<int64_t>(share, 4 * boxes_across), 12 * boxes_across)
                 : std::max<int64_t>(round_up<int64_t>(share, 8), kernel.tile_n * 3 / 4 / 8 * 8);
}

// The more of x stays in L2, the fewer times the weights come from DRAM.
int group_height(const Plan& plan, const Extents& extents, int64_t tile_rows, const Device& device) {
  constexpr int64_t kSquareWave = 2048;  // Rows at which a wave of tiles reads about as much x as weights.
  const int64_t row_bytes = std::max<int64_t>(extents.k, 1) * bytes_of(extents.format);
  const bool weights_stay =
      double(weight_count(plan.kernel->pass)) * extents.n * row_bytes <= device.l2_bytes / 8;
  // Hopper holds a copy of shared data in each half of its L2.
  int64_t rows = weights_stay ? kSquareWave : std::max(kSquareWave, device.l2_bytes / 9 * 4 / row_bytes);
  // This epilogue's traffic sweeps x out of L2 in any case, and DRAM prefers its rows in longer runs.
  if (plan.kernel->pass == Pass::kDown) rows = kSquareWave / 2;
  const int64_t height = ceil_div<int64_t>(rows, plan.tile_m * plan.kernel->cluster.m);
  return ceil_div(tile_rows, ceil_div(tile_rows, height));
}

// Where the job is to stream a few experts' weights, narrower tiles may spread them better over the SMs.
std::optional<Plan> grouped_plan(const Kernel& kernel, const Extents& extents, const Device& device) {
  // A box by K has one size, and so have a step of the branches' epilogue and a block of scales.
  const bool may_narrow = !cooperates(kernel.schedule) && !is_by_k(kernel.pass) &&
                          !is_expert_branches(kernel.pass) && extents.m <= kFewPairs;
  std::optional<Plan> best;
  for (int eighths = 8; eighths >= (may_narrow ? 4 : 8); --eighths) {
    Plan plan{&kernel, kernel.tile_m, kernel.tile_n * eighths / 8};
    plan.tile_rows = std::min(extents.m, extents.m / kernel.tile_m + extents.experts);
    plan.tile_columns = ceil_div<int64_t>(extents.n, plan.tile_n);
    const int64_t tiles = int64_t{plan.tile_rows} * plan.tile_columns;
    if (tiles > kMaxBlocks) break;
    plan.blocks = std::min(tiles, resident_clusters(kernel, device));
    plan.streams_weights = extents.m <= 2 * kernel.tile_m * extents.experts;
    plan.microseconds = kernel_microseconds(plan, extents, device);
    if (!best || plan.microseconds < best->microseconds) best = plan;
  }
  return best;
}

// Each expert has these tiles, for each of at most two results.
std::optional<Plan> ragged_plan(const Kernel& kernel, const Extents& extents, const Device& device) {
  constexpr int kSquareWave = 11;  // Rows of tiles at which a wave reads about as much of x as of w.
  Plan plan{&kernel, kernel.tile_m, kernel.tile_n};
  plan.tile_rows = ceil_div<int64_t>(extents.k, plan.tile_m);
  plan.tile_columns = ceil_div<int64_t>(extents.n, plan.tile_n);
  const int64_t tiles = extents.experts * plan.tile_rows * plan.tile_columns;
  if (2 * tiles > kMaxBlocks) return std::nullopt;
  plan.blocks = std::min(tiles, resident_clusters(kernel, device));
  plan.group_m = ceil_div(plan.tile_rows, ceil_div(plan.tile_rows, kSquareWave));
  plan.microseconds = kernel_microseconds(plan, extents, device);
  return plan;
}

// The same plan in whole tiles and with a tail, if its last wave is small enough to be cut up.
std::optional<Plan> with_tail(Plan plan, const Extents& extents, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  plan.tile_n = kernel.tile_n;
  const int64_t columns = ceil_div<int64_t>(extents.n, plan.tile_n),
                resident = resident_clusters(kernel, device);
  plan.tile_columns = columns * plan.tile_rows / resident * resident / plan.tile_rows;
  if (extents.rank > 0 || plan.tile_columns == 0 || plan.tile_columns == columns) return std::nullopt;

  const int64_t clusters = std::min(int64_t{plan.tile_rows} * plan.tile_columns, resident);
  plan.blocks = clusters * kernel.cluster.size();
  Tail& tail = plan.tail;
  tail.tile_columns = columns - plan.tile_columns;
  const int64_t most_rows = clusters / tail.tile_columns;
  if (most_rows <= plan.tile_rows) return std::nullopt;
  tail.tile_m = std::max(used_rows(kernel, extents.m, most_rows), kNarrowestFlexibleTile);
  tail.tile_rows = ceil_div<int64_t>(extents.m, tail.tile_m * kernel.cluster.m);
  if (tail.tile_m >= plan.tile_m) return std::nullopt;
  return plan;
}

}  // namespace

std::optional<Plan> plan_with(const Kernel& kernel, const Extents& extents, const Device& device) {
  if (!can_run(kernel, extents, device)) return std::nullopt;
  Plan plan{&kernel, kernel.tile_m, kernel.tile_n};
  if (extents.m == 0 || extents.n == 0) return plan;
  if (kernel.schedule == Schedule::kRagged) return ragged_plan(kernel, extents, device);
  if (is_grouped(kernel.pass)) return grouped_plan(kernel, extents, device);

  const int64_t tile_rows = ceil_div<int64_t>(extents.m, kernel.tile_m * kernel.cluster.m);
  if ((kernel.pass == Pass::kForward || kernel.pass == Pass::kLinear) && !cooperates(kernel.schedule)) {
    plan.tile_m = used_rows(kernel, extents.m, tile_rows);
    plan.tile_n = used_columns(kernel, extents.n, tile_rows, device);
  }
  plan.tile_rows = tile_rows;
  plan.tile_columns = ceil_div<int64_t>(extents.n, plan.tile_n * kernel.cluster.n);
  const int64_t tiles = tile_rows * plan.tile_columns;
  if (tiles > kMaxBlocks / kernel.cluster.size()) return std::nullopt;

  const bool persistent = is_persistent(kernel.schedule);
  plan.blocks =
      (persistent ? std::min(tiles, resident_clusters(kernel, device)) : tiles) * kernel.cluster.size();
  plan.group_m = group_height(plan, extents, tile_rows, device);
  // A few blocks that share weights read them together at first, and drift apart in later waves.
  const bool in_step = persistent && tile_rows <= 4 && tiles <= 2 * clusters_across(kernel, device);
  plan.streams_weights = tile_rows == 1 || in_step;
  if (kernel.schedule == Schedule::kFlexible) plan = with_tail(plan, extents, device).value_or(plan);
  plan.microseconds = kernel_microseconds(plan, extents, device);
  return plan;
}

std::optional<Plan> best_plan(Pass pass, const Extents& extents, const Device& device) {
  // Where both run, the Ampere kernel at best ties with Hopper's, and the estimates cannot call a tie.
  const auto rank = [](const Plan& plan) {
    return std::pair(plan.kernel->schedule == Schedule::kMultistage, plan.microseconds);
  };
  std::optional<Plan> best;
  for (const Kernel& kernel : kernels()) {
    if (kernel.pass != pass || (kernel.schedule == Schedule::kFlexible && extents.m > kLargestBatch))
      continue;
    const auto plan = plan_with(kernel, extents, device);
    if (plan && (!best || rank(*plan) < rank(*best))) best = plan;
  }
  return best;
}

}  // namespace cutlass_glu::detail
