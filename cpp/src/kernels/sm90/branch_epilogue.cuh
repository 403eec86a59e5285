// The end of `dout @ down` for experts. From that product and the two branches it makes the branches'
// gradients, the weighted y for down's gradient, and the dot products for the routing weights' gradients.
//
// The product is rounded, as eager's is, and turned into rows. All the rest is done on those.
#pragma once

#include "kernels/elementwise.cuh"
#include "kernels/sm90/expert_epilogue.cuh"

namespace cutlass_glu::detail::sm90 {

// All of its matrices have aligned rows, which are padded to whole units.
template <class Element, class Gates, int kTokens>
class BranchEpilogue {
  using Rows = Transposer<Element, kTokens>;

 public:
  using Storage = typename Rows::Storage;

  CUTLASS_DEVICE BranchEpilogue(const ExpertResults& results, const ExpertTile& tile, Storage& storage,
                                uint32_t barrier)
      : results_(results), tile_(tile), transposer_(storage, barrier) {}

  // A step is one half of one chunk. Unrolled, the steps would outgrow the instruction cache.
  CUTLASS_DEVICE void finish(const float (&accumulators)[kTokens]) const {
    RoundedHalf<Element, kTokens> dy[2];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      dy[half].fill([&](int i) { return accumulators[half * kTokens / 2 + i]; });
      CUTE_UNROLL
      for (uint32_t& pair : dy[half].pairs) cute::warpgroup_fence_operand(pair);
    }
    prefetch_branches();  // Its loop also keeps the loads below from taking registers before those are free.
    Inputs inputs[kUnits];
    CUTE_UNROLL
    for (int i = 0; i < kUnits; ++i) inputs[i] = load(place_of(0, i));
    const float* units = results_.groups.weighting.units;
    const float per_unit = units ? reciprocal_of_power(__ldcg(units + tile_.expert)) : 1;

    CUTE_NO_UNROLL
    for (int step = 0; step / 2 * Rows::kChunkRows < tile_.rows; ++step) {
      transposer_.sync();
      CUTE_UNROLL
      for (int known = 0; known < 2 * kTokens / Rows::kChunkRows; ++known) {
        if (known == step) transposer_.put(dy[known % 2], known / 2 * Rows::kChunkRows);
      }
      transposer_.sync();
      CUTE_UNROLL
      for (int i = 0; i < kUnits; ++i) {
        if (step / 2 * Rows::kChunkRows + 16 * i >= tile_.rows) break;
        process(place_of(step, i), transposer_.get(16 * i), inputs[i], per_unit);
        inputs[i] = load(place_of(step + 1, i));
      }
    }
  }

 private:
  static constexpr int kUnits = Rows::kChunkRows / 16, kUnitColumns = kWidth<Element>;
  static_assert(8 * kUnitColumns == kDotColumns);
  using Floats = cutlass::Array<float, kUnitColumns>;

  struct Place {
    int row, column;
    bool is_inside;
  };

  struct Inputs {
    uint4 branches[2];
    float weight;
  };

  // Of two. A division calls a subroutine, and a kernel with any call builds wgmma's descriptors the slow
  // way.
  CUTLASS_DEVICE static float reciprocal_of_power(float power) {
    return __uint_as_float(2 * __float_as_uint(1.0f) - __float_as_uint(power));
  }

  CUTLASS_DEVICE Place place_of(int step, int unit) const {
    const int row = step / 2 * Rows::kChunkRows + 16 * unit + transposer_.own_row();
    const int column = tile_.column + step % 2 * kDotColumns + kUnitColumns * transposer_.own_unit();
    return {tile_.first_row + row, column, row < tile_.rows && column < results_.output.n};
  }

  CUTLASS_DEVICE const uint4* branch_at(int branch, int row, int column) const {
    const Operand& matrix = results_.traffic.reads[branch];
    return reinterpret_cast<const uint4*>(static_cast<const Element*>(matrix.data) + row * matrix.stride +
                                          column);
  }

  // So that only the first step waits for DRAM.
  CUTLASS_DEVICE void prefetch_branches() const {
    const int unit = transposer_.own_unit(), column = tile_.column + unit % 4 * 32;
    if (column >= results_.output.n) return;
    CUTE_NO_UNROLL
    for (int row = transposer_.own_row(); row < tile_.rows; row += 16) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(branch_at(unit / 4, tile_.first_row + row, column)));
    }
  }

  CUTLASS_DEVICE Inputs load(const Place& place) const {
    Inputs inputs{{}, 1};
    if (!place.is_inside) return inputs;
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) inputs.branches[i] = __ldcg(branch_at(i, place.row, place.column));
    if (const float* weights = results_.groups.weighting.of_rows) inputs.weight = __ldcg(weights + place.row);
    return inputs;
  }

  CUTLASS_DEVICE void store(int index, int row, int column, const uint4& unit) const {
    const Target& target = results_.traffic.writes[index];
    *reinterpret_cast<uint4*>(static_cast<Element*>(target.data) + row * target.stride + column) = unit;
  }

  CUTLASS_DEVICE static uint4 interleaved(uint32_t gates, uint32_t values, uint32_t more_gates,
                                          uint32_t more_values) {
    constexpr uint32_t kFirsts = 0x5410, kSeconds = 0x7632;
    return {__byte_perm(gates, values, kFirsts), __byte_perm(gates, values, kSeconds),
            __byte_perm(more_gates, more_values, kFirsts), __byte_perm(more_gates, more_values, kSeconds)};
  }

  CUTLASS_DEVICE void process(const Place& place, uint4 products, const Inputs& inputs,
                              float per_unit) const {
    const Output& output = results_.output;
    const Floats dy = widened<Element>(products);
    const Floats gates = widened<Element>(inputs.branches[0]), values = widened<Element>(inputs.branches[1]);
    Floats d_gate, d_value, y;
    Gates::select(output.gate, output.limits, [&](auto gate) {
      CUTE_UNROLL
      for (int i = 0; i < kUnitColumns; ++i) {
        const auto slopes = gate.template differentiate<FastMath>(gates[i], values[i], kNoBias, kNoBias);
        d_gate[i] = slopes.gate, d_value[i] = slopes.value, y[i] = slopes.y;
      }
    });
    float dot = 0;
    CUTE_UNROLL
    for (int i = 0; i < kUnitColumns; ++i) {
      if (i < output.n - place.column) dot = fmaf(dy[i], y[i], dot);
      const float weighted = inputs.weight * dy[i];
      d_gate[i] *= weighted, d_value[i] *= weighted, y[i] *= inputs.weight * per_unit;
    }
    CUTE_UNROLL
    for (int distance = 1; distance < 8; distance *= 2) dot += __shfl_xor_sync(kAllLanes, dot, distance);
    if (!place.is_inside) return;

    if (float* dots = results_.groups.weighting.dots; dots && transposer_.own_unit() == 0) {
      dots[int64_t{place.row} * ceil_div<unsigned>(output.n, kDotColumns) +
           unsigned(place.column) / kDotColumns] = dot;
    }
    if (results_.traffic.writes[2].data) store(2, place.row, place.column, narrowed<Element>(y));
    if (!results_.traffic.writes[0].data) return;
    const uint4 first = narrowed<Element>(d_gate), second = narrowed<Element>(d_value);
    if (results_.groups.interleaves) {
      store(0, place.row, 2 * place.column, interleaved(first.x, second.x, first.y, second.y));
      store(0, place.row, 2 * place.column + kUnitColumns, interleaved(first.z, second.z, first.w, second.w));
    } else {
      store(0, place.row, place.column, first), store(1, place.row, place.column, second);
    }
  }

  const ExpertResults& results_;
  const ExpertTile tile_;
  const Rows transposer_;
};

}  // namespace cutlass_glu::detail::sm90
