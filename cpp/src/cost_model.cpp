// Times are in microseconds. scripts/fit_planner.py fits the constants.
#include "cost_model.h"

#include <algorithm>
#include <cmath>
#include <iterator>

namespace cutlass_glu::detail {
namespace {

// Limits that overlap in time still cost a little more than the largest of them.
template <class... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((double(times) * times * times * times) + ...)));
}

double memory_time(double elements, const Device& device) {
  constexpr double kMemoryEfficiency = 0.842;
  // About 32 bytes a clock, so a few SMs cannot draw all that the memory gives, whoever's kernel they run.
  constexpr double kSmBytesPerUs = 64e3;
  const double bytes_per_us = std::min(device.memory_bytes_per_us, kSmBytesPerUs * device.sm_count);
  return elements * kElementBytes / (kMemoryEfficiency * bytes_per_us);
}

// An operand's element, and a result's, as so many of 16 bits. A product's time goes as the first.
double input_size(Format format) { return double(bytes_of(format)) / kElementBytes; }
double output_size(Format format) { return std::max(input_size(format), 1.0); }

// These two are of one SM, relative to an H200's.
double wgmma_rate(const Device& device) { return device.sm_teraflops / kH200SmTeraflops; }

double mma_sync_rate(const Device& device) {
  // This puts cuBLAS at four fifths of a card's nominal rate. No faster SM is taken to gain from mma.sync.
  constexpr double kTeraflopsAtFullRate = 5.6;
  return std::min(1.0, device.sm_teraflops / kTeraflopsAtFullRate);
}

// The [m, n] matrices that an epilogue reads or writes.
int matrices_moved(Pass pass) {
  return pass == Pass::kForward || pass == Pass::kLinear ? 1 : read_count(pass) + Traffic::kWrites;
}

// A tile's products in one step, as so many outputs of a dual GEMM.
double dual_outputs(const Kernel& kernel) {
  return kernel.tile_m * kernel.tile_n * weight_count(kernel.pass) / 2;
}

constexpr double kPerProduct = 3.48e-5;  // With wgmma, for each of those outputs.

// A step's products, given their time on an H200. Slower tensor cores set the pace whatever the schedule.
double product_time(double on_h200, double outputs, const Device& device) {
  return wgmma_rate(device) < 1 ? std::max(on_h200, kPerProduct * outputs / wgmma_rate(device)) : on_h200;
}

// What each element adds to an epilogue if y's rows are not aligned. TMA can then move none of them.
double unaligned_cost(const Kernel& kernel) {
  constexpr double kUnalignedRows = 0.333, kUnalignedFlexible = 4.01, kUnalignedSave = 4.1,
                   kUnalignedRecompute = 5.98;
  if (kernel.schedule == Schedule::kFlexible) return kUnalignedFlexible;
  if (kernel.pass == Pass::kSave) return kUnalignedSave;
  return kernel.pass == Pass::kRecompute ? kUnalignedRecompute : kUnalignedRows;
}

// What an epilogue takes, as so many elements of a y with aligned rows.
double epilogue_size(const Kernel& kernel, const Extents& extents) {
  constexpr double kTrainingElement = 0.559;
  const int matrices = matrices_moved(kernel.pass);
  const double cost = (matrices > 1 ? kTrainingElement * matrices : 1) +
                      (extents.n % kRowAlignment != 0) * unaligned_cost(kernel);
  return kernel.tile_m * kernel.tile_n * cost * output_size(kernel.format);
}

// A plan in the units that cost time. A step is one K tile of one block's tile.
struct Work {
  double tile_rows;   // Of clusters.
  double tiles;       // Blocks' tiles.
  double rounds;      // Tiles on the busiest SM.
  double concurrent;  // How many of those it holds at once.
  double steps;       // In each tile.
  double tokens;      // In a tile.
  double outputs;     // That a step's products are for.
  double rows;        // Of K tile, that a step loads.
  double epilogue;    // See epilogue_size().
  double memory;      // The time to read each input and write each result, once.
  double rounding;    // The time to round x to float8.

  Work(const Plan& plan, const Extents& extents, const Device& device) {
    const int64_t m = extents.m, n = extents.n, k = extents.k + extents.rank;
    const Kernel& kernel = *plan.kernel;
    const Cluster cluster = kernel.cluster;
    tile_rows = plan.tile_rows;
    const int64_t clusters = int64_t{plan.tile_rows} * plan.tile_columns;
    const int64_t across = clusters_across(kernel, device);
    tiles = clusters * cluster.size();
    rounds = ceil_div(clusters, across);
    concurrent = std::min<double>(rounds, resident_clusters(kernel, device) / across);
    steps = ceil_div<int64_t>(k, kernel.tile_k * cluster.k);
    const int width = std::max(plan.tile_m, kNarrowestFlexibleTile);
    outputs = kernel.schedule == Schedule::kFlexible ? width * kernel.tile_n : dual_outputs(kernel);
    epilogue = epilogue_size(kernel, extents);
    tokens = std::min<int64_t>(m, plan.tile_m);
    rows = tokens + weight_count(kernel.pass) * plan.tile_n;

    // DRAM gives its full rate only to all of the SMs, and blocks that share weights may each fetch them.
    constexpr double kIdleSms = 0.146;
    constexpr double kRefetch = 0.0262, kRefetchPerDoubling = 0.14;
    const double refetch = tile_rows > 1 ? kRefetch + kRefetchPerDoubling * std::log2(tile_rows) : 0;
    const double idle = 1 - tiles / (rounds * device.sm_count);
    const double weights = double(weight_count(kernel.pass)) * n * k * (1 + kIdleSms * idle + refetch);
    constexpr double kRoundingWait = 1.73;
    rounding = is_float8(kernel.format) ? kRoundingWait + memory_time(1.5 * m * k, device) : 0;
    memory = memory_time((double(m) * k + weights) * input_size(kernel.format) +
                             double(m) * n * (matrices_moved(kernel.pass) - 0.5) * output_size(kernel.format),
                         device);
  }
};

// Past a certain ratio of loads to products, L2 no longer keeps up, the less so the more of x each wave reads
// again. Fewer SMs share a tile of x than share one of the weights, so its rows weigh more.
double excess_rows(const Plan& plan, const Work& work) {
  constexpr double kRowsPerOutput = 0.027, kExcessPerToken = 0.487, kSharedWeightsSaving = 0.271;
  constexpr double kExcessPerTileRow = 0.402, kMostRereads = 26.8;
  const double saved = plan.kernel->cluster.m > 1 ? kSharedWeightsSaving * 2 * plan.tile_n : 0;
  const double rows = work.rows + kExcessPerToken * work.tokens - saved;
  const double reread = work.rounds > 1 ? std::min(work.tile_rows, kMostRereads) : 0;
  return std::max(0.0, rows - kRowsPerOutput * work.outputs) * (1 + kExcessPerTileRow * reread);
}

// At the power limit the clock falls, so work counts in total: an idle SM lends most of its share to the
// others.
double power_time(const Plan& plan, const Work& work, const Device& device) {
  constexpr double kPowerPerProduct = 3.04e-05, kPowerPerRow = 9.43e-05, kPowerPerToken = 8.42e-05;
  constexpr double kPowerPerOutput = 1.03e-05, kPerExcessRow = 0.000113, kMulticastSaving = 0.363;
  constexpr double kNarrowStore = 1.67e-06;  // For each halving of a store's alignment below 64 bytes.

  const Kernel& kernel = *plan.kernel;
  const int shared_rows = kernel.cluster.n > 1 ? plan.tile_m : kernel.cluster.m > 1 ? 2 * plan.tile_n : 0;
  const double loads =
      kPowerPerRow * (work.rows - kMulticastSaving * shared_rows) + kPowerPerToken * work.tokens;
  constexpr double kTf32Power = 0.55, kFloat8Power = 1.07, kFloat8Excess = 0.474;
  const bool is_narrow = is_float8(kernel.format);
  const double of_format = is_narrow ? kFloat8Power : kernel.format == Format::kTf32 ? kTf32Power : 1;
  const double step = of_format * kPowerPerProduct * work.outputs + loads +
                      (is_narrow ? kFloat8Excess : 1) * kPerExcessRow * excess_rows(plan, work);
  const bool splits_lines = kernel.pass != Pass::kForward && plan.tile_n % 64 != 0;
  const int halvings = splits_lines + (plan.tile_n % 32 != 0) + (plan.tile_n % 16 != 0);
  const double stores = (kPowerPerOutput + kNarrowStore * halvings) * work.epilogue;
  constexpr double kIdlePower = 0.208;
  const double per_sm = work.tiles / device.sm_count;
  return (per_sm + kIdlePower * (work.rounds - per_sm)) * (work.steps * step + stores);
}

// Back to back, a kernel's prologue overlaps the kernel before it, as far as the GPU has room for both.
double launch_time(const Plan& plan, const Device& device) {
  constexpr double kLaunch = 1.4;
  constexpr double kPerWave = 0.328;
  constexpr double kClusterStart = 0.244;
  constexpr double kCrowdedCluster = 0.207;  // A cluster waits until neighbouring SMs are all free.

  const int size = plan.kernel->cluster.size();
  const double fill = std::min(1.0, double(plan.blocks) / size / resident_clusters(*plan.kernel, device));
  const double crowding = size > 1 ? kClusterStart + kCrowdedCluster * fill * fill * fill * fill : 0;
  return kLaunch + kPerWave * plan.blocks / device.sm_count + crowding;
}

double pingpong_time(const Plan& plan, const Work& work, const Device& device) {
  constexpr double kShortestStep = 0.138, kPingpongPerRow = 0.000714, kPerRowByK = 0.00122;
  constexpr double kPingpongPerProduct = 3.94e-05, kHiddenPerOutput = 0.000198;
  constexpr double kClusterPerTile = 0.0305;
  constexpr double kPerOutput = 9.22e-05, kPerTrainingOutput = 3.46e-05;

  const Kernel& kernel = *plan.kernel;
  const double products = product_time(kPingpongPerProduct * work.outputs, work.outputs, device);
  const double per_row = is_by_k(kernel.pass) ? kPerRowByK : kPingpongPerRow;
  const double mainloop = work.steps * overlapped(products, kShortestStep, per_row * work.rows);
  // With a short K, an epilogue outlasts the other consumer's mainloop.
  const double tile = overlapped(mainloop, kHiddenPerOutput * work.epilogue) +
                      (kernel.cluster.size() > 1 ? kClusterPerTile : 0);
  const double last_epilogue =
      (kernel.pass == Pass::kForward ? kPerOutput : kPerTrainingOutput) * work.epilogue;
  return launch_time(plan, device) + last_epilogue +
         overlapped(work.rounds * tile, power_time(plan, work, device), work.memory);
}

double flexible_time(const Plan& plan, const Work& work, const Extents& extents, const Device& device) {
  constexpr double kFlexiblePerProduct = 3.9e-05, kFlexibleLatency = 0.896, kFlexiblePerRow = 0.000311;
  constexpr double kFlexiblePerOutput = 0.000134, kFlexiblePower = 1.12, kFlexibleCluster = 0.0732;

  const Kernel& kernel = *plan.kernel;
  const auto busy_time = [&](const Work& part) {
    const double products = product_time(kFlexiblePerProduct * part.outputs, part.outputs, device);
    const double step =
        overlapped(products, kFlexibleLatency / (kernel.stages - 1), kFlexiblePerRow * part.rows);
    return part.rounds * (part.steps * step + (kernel.cluster.size() > 1 ? kFlexibleCluster : 0));
  };
  double busy = busy_time(work), power = power_time(plan, work, device);
  if (plan.tail.tiles() > 0) {
    const Work tail(tail_of(plan), extents, device);
    busy += busy_time(tail), power += power_time(tail_of(plan), tail, device);
  }
  const double last_epilogue = kFlexiblePerOutput * work.epilogue;
  return launch_time(plan, device) + last_epilogue + overlapped(busy, kFlexiblePower * power, work.memory);
}

// Scaling a step's parts, and waiting for them, keeps the tensor cores a little idle.
double cooperative_step(const Kernel& kernel, const Device& device) {
  constexpr double kScaledPerStep = 0.0253, kScaledPerProduct = 3.93e-05;
  return product_time(kScaledPerStep + kScaledPerProduct * dual_outputs(kernel), dual_outputs(kernel),
                      device);
}

// No epilogue is hidden.
double cooperative_finish(const Kernel& kernel) {
  constexpr double kScaledPerTile = 0.649, kScaledPerOutput = 7.19e-05;
  return kScaledPerTile + kScaledPerOutput * kernel.tile_m * kernel.tile_n;
}

double cooperative_time(const Plan& plan, const Work& work, const Device& device) {
  constexpr double kScalingPower = 1.37, kOneConsumer = 0.52, kCooperativePerRow = 0.000311;
  const Kernel& kernel = *plan.kernel;
  // With at most 64 tokens one consumer is idle.
  const double products = cooperative_step(kernel, device) * (work.tokens <= 64 ? kOneConsumer : 1);
  const double tile =
      work.steps * overlapped(products, kCooperativePerRow * work.rows) + cooperative_finish(kernel);
  const double power = kScalingPower * power_time(plan, work, device);
  return launch_time(plan, device) + overlapped(work.rounds * tile, power, work.memory);
}

double decode_time(const Plan& plan, const Work& work, const Device& device) {
  constexpr double kDecodeLatency = 1.13, kDecodeMemory = 0.98, kScaledDecodeMemory = 0.993;
  constexpr double kDecodePerToken = 0.00199;
  constexpr double kRestart = 1.06;        // A new block starts with an empty pipeline.
  constexpr double kSharedStart = 0.0808;  // Blocks that start on the same weights queue for them.
  constexpr double kFinishPerToken = 0.0112;
  constexpr double kStagePerToken = 0.00243;
  constexpr double kSplitCost = 0.891;
  constexpr double kSplitPerToken = 0.0123;

  const Kernel& kernel = *plan.kernel;
  const int split = kernel.cluster.k;
  constexpr double kScaledDecodeStep = 0.0331, kScaledPerToken = 0.00409, kScaledExchange = 0.109;
  const bool is_scaled = is_float8(kernel.format);
  const double on_h200 =
      is_scaled * (kScaledDecodeStep + kScaledPerToken * kernel.tile_m) + kDecodePerToken * kernel.tile_m;
  const double products = product_time(on_h200, work.outputs, device);
  // Blocks that start beside those that round x take what room there is, so two may share an SM.
  constexpr double kDecodePerRow = 0.00117, kPairing = 1.55;
  const bool has_room = resident_clusters(kernel, device) > clusters_across(kernel, device);
  const double pairing = is_scaled && has_room && work.rounds == 1 ? kPairing : 1;
  const double step = overlapped(kDecodeLatency / kernel.stages / work.concurrent, pairing * products,
                                 pairing * kDecodePerRow * work.rows);
  const double exchange =
      split > 1 ? is_scaled * kScaledExchange + kSplitCost + kSplitPerToken * plan.tile_m : 0;
  const double finish = kStagePerToken * kernel.tile_m + kFinishPerToken * plan.tile_m / split + exchange;
  const double waves = std::ceil(work.rounds / work.concurrent);
  return launch_time(plan, device) + kSharedStart * std::log2(work.tile_rows) + waves * finish +
         (waves - 1) * kRestart +
         overlapped(work.rounds * work.steps * step, power_time(plan, work, device),
                    (is_scaled ? kScaledDecodeMemory : kDecodeMemory) * work.memory);
}

double multistage_time(const Plan& plan, const Work& work, const Device& device) {
  constexpr double kMultistageLaunch = 2.5;
  constexpr double kMultistagePerProduct = 5.12e-7;
  constexpr double kMultistagePerElement = 1.98e-5;
  constexpr double kMultistageLatency = 0.707;
  constexpr double kMultistagePerOutput = 2.5e-4;

  const Kernel& kernel = *plan.kernel;
  const double busy = kernel.tile_k * (kMultistagePerProduct * dual_outputs(kernel) +
                                       kMultistagePerElement * (kernel.tile_m + 2 * kernel.tile_n));
  const double step =
      overlapped(busy / mma_sync_rate(device), kMultistageLatency / (kernel.stages - 1) / work.concurrent);
  const double tile =
      work.steps * step + kMultistagePerOutput * kernel.tile_m * kernel.tile_n * matrices_moved(kernel.pass);
  return kMultistageLaunch + overlapped(work.rounds * tile, work.memory);
}

constexpr double kPerRowLoaded = 0.00231;  // From L2, in a step of the experts' kernels.

// How many experts are likely to have any rows, if each pair chooses at random.
double chosen_experts(const Extents& extents) {
  return extents.experts * (1 - std::pow(1 - 1.0 / extents.experts, extents.m));
}

// With `chosen` experts. Only the device knows the routing, so they are taken to be as uneven as trained
// ones.
double grouped_time(const Plan& plan, const Extents& extents, const Device& device, double chosen) {
  constexpr double kShares[] = {0.3, 0.55, 0.75, 0.95, 1.3, 2.15};  // Of the mean, for as many experts each.
  constexpr double kGroupedLatency = 1.07, kIssue = 0.127;
  constexpr double kPerTile = 0.0988;
  constexpr double kStartPerToken =
      0.0157;  // A larger tile has more code to fetch, and a longer last epilogue.

  const Kernel& kernel = *plan.kernel;
  const double steps = ceil_div<int64_t>(extents.k, kernel.tile_k),
               weight_rows = weight_count(kernel.pass) * plan.tile_n;
  double parts = 0, busy = 0;  // For the average expert and one column of tiles.
  for (const double share : kShares) {
    const double rows = std::max(1.0, share * extents.m / chosen),
                 own_parts = std::ceil(rows / kernel.tile_m);
    const double width = std::ceil(rows / 16) * 16 / own_parts;
    const double products = kPerProduct * 64 * width / wgmma_rate(device);
    const bool shares = cooperates(kernel.schedule);
    const double step =
        overlapped(shares ? cooperative_step(kernel, device) : products,
                   kPerRowLoaded * (weight_rows + width), kIssue, kGroupedLatency / kernel.stages);
    parts += own_parts / std::size(kShares),
        busy +=
        own_parts * (steps * step + (shares ? cooperative_finish(kernel) : kPerTile)) / std::size(kShares);
  }
  const double tiles = std::ceil(chosen * parts * plan.tile_columns - 0.01), tile = busy / parts;
  const double memory =
      memory_time(chosen * weight_count(kernel.pass) * extents.n * extents.k * input_size(kernel.format) +
                      double(extents.m) * extents.n,
                  device);
  // A short pipeline reads DRAM in short runs.
  constexpr double kShallowness = 1.6;
  const double stream =
      memory * (1 + cooperates(kernel.schedule) * kShallowness / kernel.stages / kernel.stages);
  const auto wave = [&](double count) { return count > 0 ? overlapped(tile, stream * count / tiles) : 0; };
  const double full_waves = std::floor(tiles / plan.blocks);
  return launch_time(plan, device) + kStartPerToken * kernel.tile_m + full_waves * wave(plan.blocks) +
         wave(tiles - full_waves * plan.blocks);
}

double grouped_time(const Plan& plan, const Extents& extents, const Device& device) {
  const double likely = std::round(chosen_experts(extents)), most = std::min(extents.m, extents.experts);
  double total = 0;
  for (const double more : {-1, 0, 0, 1})
    total += grouped_time(plan, extents, device, std::clamp(likely + more, 1.0, most));
  return total / 4;
}

double ragged_time(const Plan& plan, const Extents& extents, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  const double tiles = double(plan.tile_rows) * plan.tile_columns;
  const double step = overlapped(kPerProduct * dual_outputs(kernel) / wgmma_rate(device),
                                 kPerRowLoaded * (kernel.tile_n + kernel.tile_m));
  const double memory = memory_time(double(extents.experts) * extents.n * extents.k, device);
  return launch_time(plan, device) +
         overlapped(tiles * extents.m / kernel.tile_k * step / plan.blocks, memory);
}

// It sorts and gathers x, and each of its steps passes through memory.
double grouped_fallback_time(Pass pass, const Extents& extents, const Device& device) {
  constexpr double kLaunches = 40, kPerProductAndK = 9e-07, kWeightPasses = 1.4, kRowPasses = 5;
  const double count = weight_count(pass), m = extents.m, n = extents.n, k = extents.k;
  const double products = kPerProductAndK / wgmma_rate(device) * count / 2 * m * n * k / device.sm_count;
  return kLaunches + products +
         memory_time(kWeightPasses * chosen_experts(extents) * count * n * k + kRowPasses * m * (n + k),
                     device);
}

}  // namespace

int64_t clusters_across(const Kernel& kernel, const Device& device) {
  // A cluster lies within one group of SMs, and those come in pairs but not in fours.
  const int size = kernel.cluster.size();
  const int estimate = (size > 2 ? device.sm_count * 11 / 12 : device.sm_count) / size;
  if (device.largest_cluster == 0) return estimate;
  return size <= std::min(device.largest_cluster, device.sm_count) ? std::max(estimate, 1) : 0;
}

int64_t resident_clusters(const Kernel& kernel, const Device& device) {
  constexpr int kReservedBytes = 1024;  // By the driver, for each block.
  const int stage_bytes =
      (kernel.tile_m + weight_count(kernel.pass) * kernel.tile_n) * kernel.tile_k * bytes_of(kernel.format);
  const int blocks = device.shared_bytes_per_sm / (kernel.stages * stage_bytes + kReservedBytes);
  return clusters_across(kernel, device) * (is_persistent(kernel.schedule) ? std::min(blocks, 1) : blocks);
}

double kernel_microseconds(const Plan& plan, const Extents& extents, const Device& device) {
  const Kernel& kernel = *plan.kernel;
  if (kernel.schedule == Schedule::kRagged) return ragged_time(plan, extents, device);
  // Or y takes a launch of its own, which writes it, reads it, and writes it again in half the bytes.
  constexpr double kRoundingLaunch = 0.89;
  const bool rounds_later = extents.feeds_float8 && !can_round_y(kernel);
  const double rounding =
      rounds_later ? kRoundingLaunch + memory_time(1.5 * extents.m * extents.n, device) : 0;
  if (is_grouped(kernel.pass)) return grouped_time(plan, extents, device) + rounding;
  const auto time = kernel.schedule == Schedule::kPingpong ? pingpong_time
                    : kernel.schedule == Schedule::kDecode ? decode_time
                    : cooperates(kernel.schedule)          ? cooperative_time
                                                           : multistage_time;
  const Work work(plan, extents, device);
  if (kernel.schedule == Schedule::kFlexible) return flexible_time(plan, work, extents, device);
  return work.rounding + time(plan, work, device) + rounding;
}

double fallback_microseconds(Pass pass, const Extents& extents, const Device& device, bool aligned,
                             bool half_sums) {
  // On data-centre Blackwell cuBLAS has tensor-core instructions that no kernel here can match.
  if (device.capability >= 100 && device.capability < 120) return 0;

  if (is_grouped(pass)) return grouped_fallback_time(pass, extents, device);

  constexpr double kFallbackLaunches = 6.8;
  constexpr double kFallbackPerProduct = 5.9e-7;
  constexpr double kFallbackPerK = 7.8e-4;  // Each of two GEMMs ends in a ragged wave.
  constexpr double kGatePasses = 3.8, kBackwardGatePasses = 7.2;
  // Elsewhere cuBLAS has only mma.sync too. It is taken to be a tenth faster at it than our kernel.
  constexpr double kMmaSyncPerProduct = 8.9e-7;

  const double m = extents.m, n = extents.n, k = extents.k, gemm_count = weight_count(pass);
  const double per_product = device.capability == 90 ? kFallbackPerProduct / wgmma_rate(device)
                                                     : kMmaSyncPerProduct / mma_sync_rate(device);
  constexpr double kThrottling = 1.29;  // By the power limit, on an H200's SMs.
  const double throttling = wgmma_rate(device) == 1 ? kThrottling : 1;
  const double speedup = half_sums ? device.half_sums_speedup : 1;
  const double size = input_size(extents.format);
  const double products =
      size * throttling * per_product / speedup * gemm_count / 2 * m * n * k / device.sm_count;
  const double reads = memory_time(size * gemm_count * (m + n) * k, device);
  if (pass == Pass::kLinear) {
    constexpr double kLinearLaunch = 3.08, kLinearPerK = 0.000442, kLinearReads = 0.955;
    return kLinearLaunch + kLinearPerK * k + overlapped(products, kLinearReads * reads);
  }
  // With unaligned rows cuBLAS falls back to older kernels that load 2 to 8 bytes at a time.
  const bool is_slow = !aligned || (pass != Pass::kDown && extents.n % kRowAlignment != 0 && extents.m > 1);
  const double gemms = is_slow ? 1.5 * overlapped(3 * products, reads) : overlapped(products, reads);
  // A low-rank term reads and writes both branches once more.
  const double passes =
      (read_count(pass) > 0 ? kBackwardGatePasses : kGatePasses) + (extents.rank > 0 ? 4 : 0);
  return kFallbackLaunches * (extents.rank > 0 ? 2 : 1) + kFallbackPerK * gemm_count / 2 * k + gemms +
         passes * memory_time(size * m * n, device);
}

std::atomic<bool>& allows_half_sums() {
  static std::atomic<bool> setting;
  return setting;
}

double copy_microseconds(int64_t elements, bool transposes, const Device& device) {
  constexpr double kCopyLaunch = 2;
  return kCopyLaunch + (transposes ? 13 : 4.6) * memory_time(elements, device);
}

}  // namespace cutlass_glu::detail
