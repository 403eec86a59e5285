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

  const bool up_is_float8 = is_float8(up.extents.format), down_is_float8 = is_float8(down.extents.format);
  if (up_is_float8) up.float8.x = arena.rounded(routing.outputs.count, up.extents.k);
  if (down_is_float8) down.float8.x = arena.rounded(down.extents.m, down.extents.k, kSpareRows);
  if (up_is_float8) up.float8.y = down.float8.x;
  const Target y = up.float8.y.data ? Target{} : arena.matrix(up.extents.m + kSpareRows, up.extents.n);
  const Target rows = is_sorted ? routing.outputs.rows : arena.matrix(down.extents.m, down.extents.n);
  send_to(up, y), send_to(down, rows);
  down.operands.x = {y.data, y.stride}, sum.rows = {rows.data, rows.stride};
  return arena.bytes();
}

}  // namespace cutlass_glu::detail
