#include "experts.h"

namespace cutlass_glu::detail {
namespace {

void send_to(Problem& problem, Target target) {
  problem.output.y = target.data, problem.output.stride = target.stride;
}

}  // namespace

void add_tables(Routing& routing, Arena& arena) {
  Routes& routes = routing.routes;
  routes.starts = arena.array<int>(routes.experts + 1);
  routing.counters = arena.array<int>(kCounters * kCounterSpacing);
  if (routing.offsets.data) return;
  routes.row_of_pair = arena.array<int>(routes.pairs), routes.token_of_row = arena.array<int>(routes.pairs);
  routing.block_counts = arena.array<int>(kSortBlocks * routes.experts);
}

size_t lay_out(Experts& experts, void* workspace) {
  auto& [routing, up, down, sum] = experts;
  Routes& routes = routing.routes;
  const bool is_sorted = routing.offsets.data != nullptr;
  Arena arena(workspace);
  if (is_sorted || routes.pairs > kFewPairs) {
    add_tables(routing, arena);
    up.groups.tiles_taken = routing.counters, down.groups.tiles_taken = routing.counters + kCounterSpacing;
  } else {
    routes.row_of_pair = arena.array<int>(routes.pairs);
  }
  up.groups.routes = down.groups.routes = routes, sum.row_of_pair = routes.row_of_pair;

  if (is_float8(up.extents.format)) up.float8.x = arena.rounded(routing.outputs.count, up.extents.k);
  if (up.extents.feeds_float8)
    up.float8.y = down.float8.x = arena.rounded(up.extents.m, up.extents.n, kSpareRows);
  const size_t before_y = arena.mark();
  const Target y = arena.matrix(up.extents.m + kSpareRows, up.extents.n);
  if (up.extents.feeds_float8) {
    arena.return_to(before_y);  // The down pass reads only the rounded one.
  } else {
    down.operands.x = {y.data, y.stride};
  }
  const Target rows = is_sorted ? routing.outputs.rows : arena.matrix(down.extents.m, down.extents.n);
  send_to(up, y), send_to(down, rows);
  sum.rows = {rows.data, rows.stride};
  return arena.bytes();
}

}  // namespace cutlass_glu::detail
