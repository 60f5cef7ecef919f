// Loads, stores and atomics. Each access is checked for alignment, and for bounds to the byte.
#pragma once

#include <atomic>

#include "arithmetic.h"

constexpr u64 MAX_POLLS = 1 << 20;

// Translates one instruction's addresses to host pointers. It remembers the last allocation, since lanes share one.
class Locator {
 public:
  Locator(Warp &warp, const Instruction &in, int operand, u64 bytes)
      : warp(warp), in(in), addresses(warp.row(in.operands[operand])), bytes(bytes) {}

  u8 *operator()(int lane) {
    u64 address = addresses[lane] + in.offset;
    if (address & (bytes - 1)) throw Fault("misaligned access");
    if (in.space == Space::shared) return shared(u32(address));
    if (in.space == Space::local) return local(u32(address), lane);
    if (last.holds(address, bytes)) return reinterpret_cast<u8 *>(address);
    return elsewhere(address, lane);
  }

 private:
  Warp &warp;
  const Instruction &in;
  Row &addresses;
  u64 bytes;
  Span last;

  u8 *shared(u64 address) {
    if (!Span{0, warp.block->shared.size()}.holds(address, bytes)) throw Fault("shared access out of bounds");
    return &warp.block->shared[address];
  }

  u8 *local(u64 address, int lane) {
    u64 frame = warp.local.size() / WARP;
    if (!Span{0, frame}.holds(address, bytes)) throw Fault("local access out of bounds");
    return &warp.local[lane * frame + address];
  }

  [[gnu::noinline]] u8 *elsewhere(u64 address, int lane) {
    if (in.space == Space::generic && address >= LOCAL_WINDOW) return local(address - LOCAL_WINDOW, lane);
    if (in.space == Space::generic && address >= SHARED_WINDOW) return shared(address - SHARED_WINDOW);
    auto &known = warp.grid->known;
    auto found = std::find_if(known.begin(), known.end(), [&](Span span) { return span.holds(address, bytes); });
    last = found != known.end() ? *found : known.emplace_back(warp.grid->find_allocation(address));
    if (!last.holds(address, bytes)) throw Fault("global access out of bounds");
    return reinterpret_cast<u8 *>(address);
  }
};

// The bytes of global memory moved by 16-byte accesses. Tests read it by name.
extern "C" {
std::atomic<u64> wide_global_bytes;
}

inline void count_access(const Instruction &in, u32 lanes, u64 bytes) {
  if (in.space == Space::global && bytes == 16) wide_global_bytes += bytes * std::popcount(lanes);
}

template <class T> void load(Warp &warp, const Instruction &in, u32 lanes) {
  int items = in.count - 1;
  Locator locate(warp, in, items, items * sizeof(T));
  count_access(in, lanes, items * sizeof(T));
  if (in.flow == Flow::yield && ++warp.grid->polls > MAX_POLLS) throw Fault("deadlock: every block is waiting");
  each_lane(lanes, [&](int lane) {
    T *target = reinterpret_cast<T *>(locate(lane));
    for (int item = 0; item < items; item++) warp.registers[in.operands[item]][lane] = target[item];
  });
}

template <class T> void store(Warp &warp, const Instruction &in, u32 lanes) {
  int items = in.count - 1;
  Locator locate(warp, in, 0, items * sizeof(T));
  count_access(in, lanes, items * sizeof(T));
  warp.grid->polls = 0;
  each_lane(lanes, [&](int lane) {
    T *target = reinterpret_cast<T *>(locate(lane));
    for (int item = 0; item < items; item++) target[item] = warp.row(in.operands[item + 1])[lane];
  });
}

// Lanes take their turns from the highest down, since a kernel is likelier to rely on the other order.
template <class T, class F> Handler atomic(F) {
  return [](Warp &warp, const Instruction &in, u32 lanes) {
    Locator locate(warp, in, 1, sizeof(T));
    warp.grid->polls = 0;
    for (int lane = WARP; lane--;) {
      if (!(lanes >> lane & 1)) continue;
      T &target = *reinterpret_cast<T *>(locate(lane)), old = target;
      T operand = warp.row(in.operands[2])[lane];
      if constexpr (std::is_invocable_v<F, T, T>) target = F()(old, operand);
      else target = F()(old, operand, T(warp.row(in.operands[3])[lane]));
      warp.row(in.operands[0])[lane] = old;
    }
  };
}

template <class T> Handler decode_atomic(const Opcode &op) {
  if (op.has("add")) return atomic<T>(OF_TWO(a + b));
  if (op.has("min")) return atomic<T>(OF_TWO(a < b ? a : b));
  if (op.has("max")) return atomic<T>(OF_TWO(a > b ? a : b));
  if (op.has("cas")) return atomic<T>(OF_THREE(a == b ? c : a));
  return op.has("exch") ? atomic<T>(OF_TWO(b)) : nullptr;
}

template <u64 WINDOW> Handler decode_window(const Opcode &op) {
  return op.has("to") ? lift<u64, u64>(OF_ONE(a - WINDOW)) : lift<u64, u64>(OF_ONE(u32(a) + WINDOW));
}

inline Handler decode_memory(const Opcode &op, Instruction &in) {
  const std::string &name = op.name();
  std::string bits = op.type()[0] == 'f' ? "b" + op.type().substr(1) : op.type();
  if (op.has("global")) in.space = Space::global;
  if (op.has("shared")) in.space = Space::shared;
  if (op.has("local")) in.space = Space::local;
  if (op.has("const") || (op.has("param") && name != "ld")) return nullptr;
  if (op.has("param")) return for_integer_or_byte(bits, []<class T>(T) { return lift<T, T>(OF_ONE(a)); });
  if (name == "cvta" && in.space == Space::shared) return decode_window<SHARED_WINDOW>(op);
  if (name == "cvta" && in.space == Space::local) return decode_window<LOCAL_WINDOW>(op);
  if (name == "cvta") return lift<u64, u64>(OF_ONE(a));
  if (op.has("relaxed") || op.has("volatile") || name == "atom") in.flow = Flow::yield;
  if (name == "ld") return for_integer_or_byte(bits, []<class T>(T) -> Handler { return load<T>; });
  if (name == "st") return for_integer_or_byte(bits, []<class T>(T) -> Handler { return store<T>; });
  return for_integer(op.type(), [&]<class T>(T) { return decode_atomic<T>(op); });
}
