// The instructions that a warp's lanes run together. Only whole warps are supported.
#pragma once

#include "state.h"

inline void require_whole_warp(Warp &warp, const Instruction &in, u32 lanes) {
  if (lanes != ALL_LANES || u32(warp.row(in.operands[in.count - 1])[0]) != ALL_LANES)
    throw Fault("a warp operation is missing some lanes");
}

enum class Shuffle { up, butterfly };

// shfl.sync result|found, value, operand, clamp, members. The flag `found` is optional.
template <Shuffle MODE> void shuffle(Warp &warp, const Instruction &in, u32 lanes) {
  require_whole_warp(warp, in, lanes);
  const int *inputs = in.operands + in.count - 4;
  Row values = warp.row(inputs[0]), operands = warp.row(inputs[1]);
  if (u32(warp.row(inputs[2])[0]) != (MODE == Shuffle::up ? 0 : 31)) throw Fault("a shuffle in segments");
  Row &results = warp.row(in.operands[0]), &found = warp.row(in.count == 6 ? in.operands[1] : SINK);
  for (int lane = 0; lane < WARP; lane++) {
    int operand = operands[lane] & 31;
    u32 source = MODE == Shuffle::up ? lane - operand : lane ^ operand;
    results[lane] = values[source < WARP ? source : lane];
    found[lane] = source < WARP;
  }
}

inline void ballot(Warp &warp, const Instruction &in, u32 lanes) {
  require_whole_warp(warp, in, lanes);
  warp.row(in.operands[0]).fill(true_lanes(warp.row(in.operands[1])));
}

inline void match_any(Warp &warp, const Instruction &in, u32 lanes) {
  require_whole_warp(warp, in, lanes);
  u32 values[WARP];
  std::copy_n(warp.row(in.operands[1]).lanes, WARP, values);
  for (int lane = 0; lane < WARP; lane++) {
    u32 peers = 0;
    for (u32 other = 0; other < WARP; other++) peers |= u32(values[other] == values[lane]) << other;
    warp.row(in.operands[0])[lane] = peers;
  }
}

// bar.red.popc result, barrier, vote. It runs once every warp has arrived.
inline void count_votes(Warp &warp, const Instruction &in, u32) {
  int votes = 0;
  for (Warp &other : warp.block->warps) votes += std::popcount(true_lanes(other.row(in.operands[2])) & other.alive);
  warp.row(in.operands[0]).fill(votes);
}

inline void nothing(Warp &, const Instruction &, u32) {}

inline Handler decode_collective(const Opcode &op, Instruction &in) {
  const std::string &name = op.name();
  in.flow = name == "bar" && !op.has("warp") ? Flow::barrier : Flow::collective;
  if (name == "bar") return op.has("warp") ? require_whole_warp : op.has("sync") ? nothing : op.has("popc") ? count_votes : nullptr;
  if (name == "vote") return op.has("ballot") ? ballot : nullptr;
  if (name == "match") return op.has("any") && op.has("b32") ? match_any : nullptr;
  if (op.has("up")) return shuffle<Shuffle::up>;
  return op.has("bfly") ? shuffle<Shuffle::butterfly> : nullptr;
}
