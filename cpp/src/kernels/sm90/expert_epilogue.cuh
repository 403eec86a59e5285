// The end of an up or a down pass: biases, the gate if there is one, and the stores.
#pragma once

#include "kernels/sm90/expert_tiles.cuh"
#include "kernels/sm90/transposer.cuh"

namespace cutlass_glu::detail::sm90 {

// What the epilogue of a grouped pass reads of its kernel's parameters.
struct ExpertResults {
  Output output;
  Traffic traffic;
  Groups groups;
  int box_columns;
};

template <class Element, class Gates, int kTokens, Pass kPass>
class ExpertEpilogue {
 public:
  using Storage = typename Transposer<Element, kTokens>::Storage;

  CUTLASS_DEVICE ExpertEpilogue(const ExpertResults& results, const ExpertTile& tile, Storage& storage,
                                uint32_t barrier)
      : results_(results), tile_(tile), transposer_(storage, barrier, interleaves()) {}

  CUTLASS_DEVICE void finish(float (&accumulators)[kTokens]) const {
    const Output& output = results_.output;
    if constexpr (kMayInterleave) separate(accumulators);
    float biases[2][2] = {};  // By half, and by set of columns.
    if (has_bias(output)) {
      CUTE_UNROLL
      for (int set = 0; set < 2; ++set) {
        const int column = 8 * transposer_.unit_of(set) + transposer_.lane() / 4;
        biases[0][set] = bias_at(output.b, column);
        biases[1][set] =
            kIsGated ? bias_at(output.c, column) : bias_at(output.b, results_.box_columns + column);
      }
    }
    const auto sums_of = [&](int half) {
      return [&, half](int i) { return accumulators[half * kHalf + i] + biases[half][i / 2 % 2]; };
    };

    if constexpr (kIsGated) {
      if (results_.traffic.writes[0].data) {
        save(sums_of(0), results_.traffic.writes[0]), save(sums_of(1), results_.traffic.writes[1]);
        if (!output.y) return;
      }
      store(gated<Element, Gates>(accumulators, biases, output), {output.y, output.stride});
    } else {
      RoundedHalf<Element, kTokens> left, right;  // Rounding both first frees the registers for the stores.
      left.fill(sums_of(0)), right.fill(sums_of(1));
      store(left, {output.y, output.stride});
      store(right, {output.y, output.stride}, results_.box_columns);
    }
  }

 private:
  static constexpr bool kIsGated = weight_count(kPass) == 2, kMayInterleave = kIsGated && is_by_k(kPass);
  static constexpr int kHalf = kTokens / 2;

  CUTLASS_DEVICE bool interleaves() const { return kMayInterleave && results_.groups.interleaves; }

  CUTLASS_DEVICE float bias_at(const void* bias, int column) const {
    const Element* own =
        bias ? static_cast<const Element*>(bias) + tile_.expert * results_.groups.bias_stride : nullptr;
    return float(load_bias<Element>(own, results_.output, int64_t{tile_.column} + column));
  }

  // Where gates and values have come in alternate rows, they are in different threads. This brings the gates
  // into the first half and the values into the second, with each box's eight columns in place of one set.
  // Otherwise it changes nothing. A branch around it would make the accumulators spill.
  CUTLASS_DEVICE void separate(float (&accumulators)[kTokens]) const {
    const bool moves = interleaves();
    const int lane = transposer_.lane(), row = lane / 4;
    const int source = moves ? 4 * (row % 4 * 2 + row / 4) + lane % 4 : lane;
    const bool holds_gates = !moves || row % 2 == 0, wants_upper = !moves || row < 4;
    const auto exchange = [&](float upper, float lower) {
      const float first = __shfl_sync(kAllLanes, holds_gates ? upper : lower, source);
      const float second = __shfl_sync(kAllLanes, holds_gates ? lower : upper, source ^ 4 * moves);
      return wants_upper ? float2{first, second} : float2{second, first};
    };
    CUTE_UNROLL
    for (int token = 0; token < kHalf / 2; ++token) {
      const int i = token / 2 * 4 + token % 2;
      const float2 left = exchange(accumulators[i], accumulators[i + 2]);
      const float2 right = exchange(accumulators[kHalf + i], accumulators[kHalf + i + 2]);
      accumulators[i] = left.x, accumulators[kHalf + i] = moves ? left.y : right.x;
      accumulators[i + 2] = moves ? right.x : left.y, accumulators[kHalf + i + 2] = right.y;
    }
  }

  // A branch, whose rows are aligned and of whole units. Every accumulator is still live, so unlike `store`
  // it rounds as it goes, and moves one unit at a time.
  template <class Sums>
  CUTLASS_DEVICE void save(Sums sums, const Target& target) const {
    using Rows = Transposer<Element, kTokens>;
    CUTE_UNROLL
    for (int first = 0; first < kTokens; first += Rows::kChunkRows) {
      if (first > 0 && first >= tile_.rows) break;
      const Rows rows = transposer_.renewed();
      rows.sync(), rows.put([&](int pair) { return rounded<Element>(pair, sums); }, first), rows.sync();
      const int column = 8 * rows.own_unit();
      if (column >= min(results_.box_columns, results_.output.n - tile_.column)) continue;
      CUTE_NO_UNROLL
      for (int row = 0; row + rows.own_row() < min(tile_.rows - first, Rows::kChunkRows); row += 16) {
        const int64_t place =
            (tile_.first_row + first + row + rows.own_row()) * target.stride + tile_.column + column;
        *reinterpret_cast<uint4*>(static_cast<Element*>(target.data) + place) = rows.get(row);
      }
    }
  }

  template <class Pairs>
  CUTLASS_DEVICE void store(const Pairs& pairs, const Target& target, int offset = 0) const {
    const int column = tile_.column + offset;
    transposer_.store(pairs, target, tile_.first_row, column, tile_.rows,
                      min(results_.box_columns, results_.output.n - column));
  }

  const ExpertResults& results_;
  const ExpertTile tile_;
  const Transposer<Element, kTokens> transposer_;
};

}  // namespace cutlass_glu::detail::sm90
