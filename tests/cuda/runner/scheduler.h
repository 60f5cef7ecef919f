// Runs a launch in a seeded random order: blocks start shuffled, several are resident at once, warps take
// turns of random length, and in some warps half the lanes run ahead of the rest.
#pragma once

#include <climits>
#include <numeric>
#include <random>

#include "state.h"

class Scheduler {
 public:
  Scheduler(const Program &program, Grid &grid, u32 blocks, u32 threads, u32 seed)
      : program(program), grid(grid), blocks(blocks), threads(threads), random(seed) {}

  void run() {
    std::vector<u32> pending(blocks);
    std::iota(pending.begin(), pending.end(), 0);
    std::shuffle(pending.begin(), pending.end(), random);
    std::vector<std::unique_ptr<Block>> resident;
    for (u32 room = RESIDENT[random() % std::size(RESIDENT)]; room-- && !pending.empty(); pending.pop_back())
      start(*resident.emplace_back(new Block), pending.back());
    while (!resident.empty()) {
      auto block = resident.begin() + random() % resident.size();
      if (take_turns(**block)) continue;
      if (pending.empty()) {
        resident.erase(block);
      } else {
        start(**block, pending.back());
        pending.pop_back();
      }
    }
  }

 private:
  static constexpr u32 RESIDENT[] = {2, 3, 7, 48};  // The last exceeds the 32 tiles of one look-back step.
  static constexpr u32 LONGEST_TURN = 2000, SPLIT_ONE_WARP_IN = 8;
  const Program &program;
  Grid &grid;
  u32 blocks, threads;
  std::minstd_rand random;

  void start(Block &block, u32 number) {
    block.shared.assign(program.shared_bytes, POISON);
    block.warps.resize(threads / WARP);
    u32 thread = 0;
    for (Warp &warp : block.warps) {
      if (!warp.registers) warp.registers.reset(new Row[program.registers]);
      warp.grid = &grid, warp.block = &block;
      warp.local.assign(program.local_bytes * WARP, POISON);
      warp.alive = ALL_LANES, warp.waiting = 0, warp.at_barrier = false;
      warp.eager = random() % SPLIT_ONE_WARP_IN ? ALL_LANES : random() ^ random() << 16;
      warp.row(NTID).fill(threads), warp.row(CTAID).fill(number), warp.row(NCTAID).fill(blocks);
      for (int lane = 0; lane < WARP; lane++)
        warp.pc[lane] = 0, warp.row(LANEID)[lane] = lane, warp.row(TID)[lane] = thread++;
    }
  }

  // Lets a few warps run, and returns whether the block has more to do.
  bool take_turns(Block &block) {
    for (int turns = 1 + random() % 8; turns--;) {
      Warp *ready[WARP], *held = nullptr;
      int count = 0;
      for (Warp &warp : block.warps)
        if (warp.alive) (warp.at_barrier ? held : ready[count++]) = &warp;
      if (count) take_turn(*ready[random() % count]);
      else if (held) pass_barrier(block, position(*held));
      else return false;
    }
    return true;
  }

  static int position(const Warp &warp) { return warp.pc[std::countr_zero(warp.alive)]; }
  static void move(Warp &warp, u32 lanes, int pc) {
    for (int lane = 0; lane < WARP; lane++) warp.pc[lane] = lanes >> lane & 1 ? pc : warp.pc[lane];
  }

  void pass_barrier(Block &block, int pc) {
    for (Warp &warp : block.warps) {
      if (!warp.alive) continue;
      if (position(warp) != pc) throw Fault("warps wait at different barriers");
      release(warp, pc);
    }
  }

  void release(Warp &warp, int pc) {
    execute(warp, program.code[pc], warp.alive);
    move(warp, warp.alive, pc + 1);
    warp.waiting = 0, warp.at_barrier = false;
  }

  // Lanes that have diverged run lowest address first, which makes them converge again.
  void take_turn(Warp &warp) {
    for (int steps = 1 + random() % LONGEST_TURN; steps > 0 && warp.alive && !warp.at_barrier;) {
      u32 ready = warp.alive & ~warp.waiting;
      if (!ready) {
        converge(warp);
        continue;
      }
      if (ready & warp.eager) ready &= warp.eager;
      int first = INT_MAX, second = INT_MAX;
      u32 lanes = 0;
      each_lane(ready, [&](int lane) {
        int pc = warp.pc[lane];
        if (pc < first) second = first, first = pc, lanes = 0;
        if (pc == first) lanes |= 1u << lane;
        else second = std::min(second, pc);
      });
      steps = run_together(warp, lanes, first, second, steps);
    }
  }

  void converge(Warp &warp) {
    int pc = position(warp);
    each_lane(warp.alive, [&](int lane) {
      if (warp.pc[lane] != pc) throw Fault("lanes wait at different warp operations");
    });
    if (program.code[pc].flow == Flow::barrier) warp.at_barrier = true;
    else release(warp, pc);
  }

  // Runs lanes from `pc` until they diverge, wait or reach `others`. Returns the steps that are left.
  int run_together(Warp &warp, u32 lanes, int pc, int others, int steps) {
    for (; steps > 0 && pc < others; steps--) {
      const Instruction &in = program.code[pc];
      u32 active = in.guard < 0 ? lanes : lanes & (true_lanes(warp.row(in.guard)) ^ -u32(in.guard_negated));
      if (!active) {
        pc++;
      } else if (in.flow <= Flow::yield || (in.flow == Flow::collective && active == warp.alive)) {
        execute(warp, in, active);
        pc++;
        if (in.flow == Flow::yield && random() % 2) steps = 0;
      } else if (in.flow == Flow::branch && active == lanes && !in.count) {
        pc = in.targets[0];
      } else {
        move(warp, lanes, pc + 1);
        diverge(warp, in, active, pc);
        return steps - 1;
      }
    }
    move(warp, lanes, pc);
    return steps;
  }

  static void diverge(Warp &warp, const Instruction &in, u32 active, int pc) {
    if (in.flow == Flow::exit) {
      warp.alive &= ~active;
    } else if (in.flow != Flow::branch) {
      move(warp, active, pc);
      warp.waiting |= active;
    } else if (!in.count) {
      move(warp, active, in.targets[0]);
    } else {
      each_lane(active, [&](int lane) { warp.pc[lane] = in.targets.at(u32(warp.row(in.operands[0])[lane])); });
    }
  }

  static void execute(Warp &warp, const Instruction &in, u32 lanes) {
    try {
      in.run(warp, in, lanes);
    } catch (const Fault &fault) {
      throw Fault(fault.what() + (" at `" + in.text + "` in block " + std::to_string(warp.row(CTAID)[0])));
    }
  }
};
