#include "experts_backward.h"

namespace cutlass_glu::detail {
namespace {

void* advance(void* data, int64_t elements) {
  return data ? static_cast<char*>(data) + elements * kElementBytes : nullptr;
}

Operand operand(const Target& target) { return {target.data, target.stride}; }

// One weight of the up pass, or half of a merged one. An interleaved weight is a single part.
struct Part {
  Operand weight;
  int64_t expert_stride;
  void *d_weight, *d_bias;
  Target d_branch = {};
};

class Layouter {
 public:
  Layouter(const BackwardInputs& inputs, const ExpertGradients& gradients, Arena& arena)
      : inputs_(inputs), wanted_(gradients), arena_(arena) {}

  ExpertsBackward steps() {
    const bool needs_d_branches = wanted_.x || wanted_.w || wanted_.v || wanted_.b || wanted_.c;
    lay_out_routing();
    split_up_weight();
    if (needs_d_branches) {
      const int64_t pitch = round_up(n_, Arena::kLineElements);
      parts_[0].d_branch = parts_[1].d_branch = arena_.matrix(rows_ + kSpareRows, 2 * pitch);
      parts_[1].d_branch.data = advance(parts_[1].d_branch.data, pitch);
    }
    const size_t lasting = arena_.mark();
    if (needs_d_branches || wanted_.down || wanted_.expert_weights) lay_out_branches(needs_d_branches);
    lay_out_biases();
    lay_out_up_weight();
    arena_.return_to(lasting);
    if (wanted_.x) lay_out_x();
    return steps_;
  }

 private:
  void lay_out_routing() {
    Routing& routing = steps_.routing = layer_.routing;
    routing.outputs = {{wanted_.x, k_}, layer_.routing.outputs.count, wanted_.x ? k_ : 0};
    add_tables(routing, arena_);
    if (!has_choices_) return;
    routing.routes.pair_of_row = arena_.array<int>(rows_);
    weighting_ = {arena_.array<float>(rows_), arena_.array<float>(experts_), nullptr};
    steps_.row_weights = {routing.routes, layer_.sum.weights, weighting_};
  }

  void split_up_weight() {
    const Operands& operands = layer_.up.operands;
    const Groups& groups = layer_.up.groups;
    parts_[0] = {operands.w, groups.w_stride, wanted_.w, wanted_.b};
    if (interleaves_) {
      if (!is_by_k(layer_.up.pass)) parts_[0].weight.stride /= 2;
      return;
    }
    parts_[1] = {operands.v, groups.v_stride, wanted_.v, wanted_.c};
    if (inputs_.layout == Layout::kSplit) return;
    const int last = inputs_.layout == Layout::kGateFirst;
    for (int i = 0; i < 2; ++i) {
      const int64_t row = i == last ? n_ : 0;
      parts_[i].d_weight = advance(wanted_.w, is_by_k(layer_.up.pass) ? row : row * k_);
      parts_[i].d_bias = advance(wanted_.b, row);
    }
  }

  Problem grouped(Pass pass, int64_t n, int64_t k) {
    Problem problem{layer_.up.dtype,
                    {rows_, n, k, 0, experts_},
                    {},
                    {nullptr, 0, nullptr, nullptr, 1, 0, int(rows_), int(n)},
                    pass};
    problem.groups.routes = steps_.routing.routes;
    problem.groups.tiles_taken = next_counter();
    return problem;
  }

  int* next_counter() { return steps_.routing.counters + kCounterSpacing * counters_++; }

  void recompute_branches(Traffic& reader) {
    Problem& up = steps_.up.emplace(layer_.up);
    up.groups.routes = steps_.routing.routes, up.groups.tiles_taken = next_counter();
    for (int i = 0; i < 2; ++i) reader.reads[i] = operand(up.traffic.writes[i] = arena_.matrix(rows_, n_));
  }

  void lay_out_branches(bool needs_d_branches) {
    // y alone needs no product. One step of it is the least that the kernel does.
    const int64_t depth =
        needs_d_branches || wanted_.expert_weights ? h_ : std::min<int64_t>(h_, kRowAlignment);
    const bool is_transposed = is_by_k(layer_.down.pass);
    Problem& pass = steps_.branches.emplace(
        grouped(is_transposed ? Pass::kExpertBranches : Pass::kExpertBranchesByK, n_, depth));
    pass.operands = {inputs_.dout, layer_.down.operands.w, {}};
    pass.output.gate = layer_.up.output.gate, pass.output.limits = layer_.up.output.limits;
    pass.groups.w_stride = layer_.down.groups.w_stride;
    pass.groups.gathers = has_choices_, pass.groups.interleaves = interleaves_,
    pass.groups.weighting = weighting_;

    const Target y = wanted_.down ? arena_.matrix(rows_, n_) : Target{};
    pass.traffic = {{operand(inputs_.branches[0]), operand(inputs_.branches[1])},
                    {parts_[0].d_branch, parts_[1].d_branch, y}};
    if (!inputs_.branches[0].data) recompute_branches(pass.traffic);
    if (wanted_.expert_weights) {
      const int dots_each = ceil_div<int64_t>(n_, kDotColumns);
      float* dots = pass.groups.weighting.dots = arena_.array<float>(rows_ * dots_each);
      steps_.of_routing = {pass.dtype, steps_.routing.routes,  dots,
                           dots_each,  inputs_.dout,           layer_.down.output.b,
                           int(h_),    wanted_.expert_weights, layer_.sum.weights.scalar};
    }
    if (wanted_.down) {
      steps_.of_down =
          of_weight(operand(y), nullptr, n_, inputs_.dout, h_, !is_transposed, {wanted_.down, nullptr}, n_);
      steps_.of_down->groups.weighting = weighting_;
    }
  }

  // A weight's gradient, from one or two matrices in the order of the rows, and one in that of the tokens.
  // Each result is `width` of the weight's `full_width`.
  Problem of_weight(Operand sorted, const void* second, int64_t width, Operand tokens, int64_t token_width,
                    bool tokens_give_rows, std::array<void*, 2> results, int64_t full_width) {
    Problem problem = grouped(Pass::kExpertWeights, token_width, width);
    Groups& groups = problem.groups;
    problem.operands = {sorted, tokens, {}}, groups.second_x = second;
    groups.gathers = has_choices_, groups.transposes = tokens_give_rows;
    groups.w_stride = full_width * token_width;
    for (int i = 0; i < 2; ++i)
      problem.traffic.writes[i] = {results[i], tokens_give_rows ? full_width : token_width};
    return problem;
  }

  void lay_out_biases() {
    const Routes& routes = steps_.routing.routes;
    const DataType dtype = layer_.up.dtype;
    for (int i = 0; i < 2; ++i) {
      steps_.of_biases[i] = {
          dtype,   operand(parts_[i].d_branch),  int(part_width_), routes.experts, routes.starts, nullptr,
          nullptr, {parts_[i].d_bias, up_width_}};
    }
    steps_.of_biases[2] = {dtype,
                           inputs_.dout,
                           int(h_),
                           routes.experts,
                           routes.starts,
                           routes.token_of_row,
                           weighting_.of_rows,
                           {wanted_.down_bias, h_}};
  }

  void lay_out_up_weight() {
    const bool has_both = parts_[0].d_weight && parts_[1].d_weight;
    const Part& first = parts_[!parts_[0].d_weight];
    if (!first.d_weight) return;
    steps_.of_up = of_weight(operand(first.d_branch), has_both ? parts_[1].d_branch.data : nullptr,
                             part_width_, layer_.up.operands.x, k_, is_by_k(layer_.up.pass),
                             {first.d_weight, parts_[1].d_weight}, up_width_);
  }

  void lay_out_x() {
    Problem& pass = steps_.of_x.emplace(
        grouped(is_by_k(layer_.up.pass) ? Pass::kExpertDown : Pass::kExpertDownByK, k_, part_width_));
    pass.operands = {operand(parts_[0].d_branch), parts_[0].weight, parts_[1].weight};
    pass.groups.w_stride = parts_[0].expert_stride, pass.groups.v_stride = parts_[1].expert_stride;
    pass.groups.second_x = parts_[1].d_branch.data;
    const Target rows = has_choices_ ? arena_.matrix(rows_, k_) : steps_.routing.outputs.rows;
    pass.output.y = rows.data, pass.output.stride = rows.stride;
    steps_.sum = {pass.dtype, operand(rows),    steps_.routing.routes.row_of_pair,
                  {},         layer_.sum.top_k, steps_.routing.outputs};
  }

  const BackwardInputs& inputs_;
  const ExpertGradients& wanted_;
  Arena& arena_;
  const Experts& layer_ = inputs_.layer;
  const int64_t rows_ = layer_.up.extents.m, n_ = layer_.up.extents.n, k_ = layer_.up.extents.k;
  const int64_t h_ = layer_.down.extents.n, experts_ = layer_.up.extents.experts;
  const bool has_choices_ = layer_.up.groups.gathers, interleaves_ = inputs_.layout == Layout::kInterleaved;
  const int64_t part_width_ = interleaves_ ? 2 * n_ : n_,
                up_width_ = inputs_.layout == Layout::kSplit ? n_ : 2 * n_;
  ExpertsBackward steps_{};
  Weighting weighting_{};
  Part parts_[2] = {};
  int counters_ = 0;
};

}  // namespace

ExpertsBackward lay_out(const BackwardInputs& inputs, const ExpertGradients& gradients, Arena& arena) {
  return Layouter(inputs, gradients, arena).steps();
}

}  // namespace cutlass_glu::detail
