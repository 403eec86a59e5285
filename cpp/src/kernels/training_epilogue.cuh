// The epilogue of the training passes. Each has three results and at most two more inputs for every output,
// far more than registers or shared memory hold, so a warp works through its accumulators one box at a time.
#pragma once

#include "kernels/box.cuh"

namespace cutlass_glu::detail {

// The warp's share of a tile, as in WarpEpilogue.
template <Pass kPass, int kBlockCount, int kRowsApart, int kColumnCount>
struct BoxGrid {
  static_assert(kColumnCount % kBoxColumns == 0);
  static constexpr Pass pass = kPass;
  static constexpr int kBlocks = kBlockCount, kColumns = kColumnCount, kAcross = kColumns / kBoxColumns;
  static constexpr int kBoxes = kBlocks * kAcross;
  static constexpr int kReads = read_count(kPass);

  CUTLASS_DEVICE static Corner corner(Corner first, int box) {
    return {first.row + box / kAcross * kRowsApart, first.column + box % kAcross * kBoxColumns};
  }

  // The thread's first accumulator in a box, of the product with one of the weights.
  CUTLASS_DEVICE static constexpr int accumulator(int box, int weight) {
    return ((box / kAcross * weight_count(kPass) + weight) * kAcross + box % kAcross) * kBoxColumns / 2;
  }
};

// A Mover carries boxes to and from global memory, with receive() and send().
template <class Element, class Gates, class Grid>
class TrainingEpilogue {
  static constexpr Pass kPass = Grid::pass;
  using Pair = cutlass::Array<float, 2>;

 public:
  CUTLASS_DEVICE TrainingEpilogue(const Output& output, unsigned first_column)
      : output_(output), biases_(kPass == Pass::kDown ? Output{} : output, first_column) {}

  // `scratch` may be memory that the mover uses to send.
  template <class Accumulators, class Mover>
  CUTLASS_DEVICE void run(Accumulators& accumulators, Mover& mover, void* scratch) {
    if (kPass != Pass::kDown && has_bias(output_)) add_biases(accumulators, static_cast<float2*>(scratch));
    CUTE_UNROLL
    for (int box = 0; box < Grid::kBoxes; ++box) {
      BoxFragment read[2], written[Traffic::kWrites];
      mover.receive(box, read);
      Gates::select(output_.gate, [&](auto gate) {
        CUTE_UNROLL
        for (int i = 0; i < BoxFragment::kPairs; ++i) {
          const auto product = [&](int weight) {
            const int first = Grid::accumulator(box, weight) + 2 * i;
            return Pair{{accumulators[first], accumulators[first + 1]}};
          };
          const auto loaded = [&](int index) { return widen(read[index].pairs[i]); };
          Pair results[Traffic::kWrites];
          if constexpr (kPass == Pass::kSave) {
            keep(gate, product(0), product(1), results);
          } else if constexpr (kPass == Pass::kRecompute) {
            differentiate(gate, product(0), product(1), loaded(0), results);
          } else {
            differentiate(gate, loaded(0), loaded(1), product(0), results);
          }
          CUTE_UNROLL
          for (int index = 0; index < Traffic::kWrites; ++index)
            written[index].pairs[i] = round(results[index]);
        }
      });
      mover.send(box, written);
    }
  }

 private:
  CUTLASS_DEVICE static Pair widen(uint32_t pair) {
    if constexpr (cute::is_same_v<Element, cutlass::bfloat16_t>) {
      return {{__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)}};
    } else {
      return cutlass::NumericArrayConverter<float, Element, 2>{}(
          reinterpret_cast<const cutlass::Array<Element, 2>&>(pair));
    }
  }

  CUTLASS_DEVICE static uint32_t round(const Pair& pair) {
    const auto rounded = cutlass::NumericArrayConverter<Element, float, 2>{}(pair);
    return reinterpret_cast<const uint32_t&>(rounded);
  }

  template <class Gate>
  CUTLASS_DEVICE static void keep(Gate, const Pair& gate, const Pair& value, Pair* results) {
    results[0] = gate, results[1] = value;
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i)
      results[2][i] = Gate::template visit<FastMath>(gate[i], value[i], kNoBias, kNoBias);
  }

  template <class Gate>
  CUTLASS_DEVICE static void differentiate(Gate, const Pair& gate, const Pair& value, const Pair& dy,
                                           Pair* results) {
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto slopes = Gate::template differentiate<FastMath>(gate[i], value[i], kNoBias, kNoBias);
      results[0][i] = dy[i] * slopes.gate, results[1][i] = dy[i] * slopes.value, results[2][i] = slopes.y;
    }
  }

  template <class Accumulators>
  CUTLASS_DEVICE void add_biases(Accumulators& accumulators, float2* shared) const {
    biases_.share(shared);
    const int lane = read_lane();
    CUTE_UNROLL
    for (int group = 0; group < Grid::kColumns / 8; ++group) {
      const float4 bias = reinterpret_cast<const float4*>(shared)[4 * group + lane % 4];
      CUTE_UNROLL
      for (int half = 0; half < 2 * Grid::kBlocks; ++half) {
        const int box = half / 2 * Grid::kAcross, offset = 4 * group + half % 2 * 2;
        const int gate = Grid::accumulator(box, 0) + offset;
        const int value = Grid::accumulator(box, weight_count(kPass) - 1) + offset;
        accumulators[gate] += bias.x, accumulators[gate + 1] += bias.z;
        accumulators[value] += bias.y, accumulators[value + 1] += bias.w;
      }
    }
    __syncwarp();
  }

  const Output& output_;
  const WarpBiases<Element, Grid::kColumns> biases_;
};

}  // namespace cutlass_glu::detail
