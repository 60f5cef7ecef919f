// The state of a running kernel: decoded instructions, warps and blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = ~0u;
constexpr u8 POISON = 0xCD;  // Fills memory that nothing has written.

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One register, for every lane. A narrow value is read by truncation.
struct alignas(64) Row {
  u64 lanes[WARP];
  u64 &operator[](int lane) { return lanes[lane]; }
  void fill(u64 value) { std::fill_n(lanes, WARP, value); }
};

// The first registers of every warp.
enum Special { TID, NTID, CTAID, NCTAID, LANEID, SINK, SPECIALS };

// Global addresses are the host's own. The other spaces have windows above any of those.
enum class Space { generic, global, shared, local };
constexpr u64 SHARED_WINDOW = 1ull << 60, LOCAL_WINDOW = 1ull << 61;

enum class Flow {
  next,
  yield,       // An access that blocks communicate through, so the warp's turn may end.
  branch,
  exit,
  collective,  // Waits for the warp's other lanes.
  barrier,     // Waits for the block's other warps too.
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp &, const Instruction &, u32 lanes);

struct Instruction {
  Handler run = nullptr;
  Flow flow = Flow::next;
  int operands[8] = {};  // A register, or the complement of a constant's number.
  int count = 0;         // The number of operands.
  int guard = -1;
  bool guard_negated = false;
  Space space = Space::generic;
  s64 offset = 0;            // Added to the address operand.
  std::vector<int> targets;  // A branch has one, or several and an operand that chooses.
  std::string text;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<u64> constants;  // The kernel's parameters come first.
  std::vector<size_t> parameter_bytes;
  int registers = SPECIALS;
  u32 max_threads = 1024;
  size_t shared_bytes = 0, local_bytes = 0;
};

struct Span {
  u64 start = 0, end = 0;
  bool holds(u64 address, u64 bytes) const { return address >= start && address < end && bytes <= end - address; }
};

// The state that all the blocks of one launch share.
struct Grid {
  std::vector<Row> constants;
  std::function<Span(u64)> find_allocation;
  std::vector<Span> known;  // The allocations that the launch has touched.
  u64 polls = 0;            // Coherent loads since memory last changed.
};

struct Block;

struct Warp {
  Grid *grid;
  Block *block;
  std::unique_ptr<Row[]> registers;
  std::vector<u8> local;
  int pc[WARP];
  u32 alive, waiting;
  u32 eager;  // Lanes that run ahead of the others until they must wait, since warps need not run in lockstep.
  bool at_barrier;

  Row &row(int operand) { return operand < 0 ? grid->constants[~operand] : registers[operand]; }
};

struct Block {
  std::vector<Warp> warps;
  std::vector<u8> shared;
};

template <class F> inline void each_lane(u32 lanes, F visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

inline u32 true_lanes(Row &row) {
  u64 lanes = 0;
  for (u64 lane = 0; lane < WARP; lane++) lanes |= (row.lanes[lane] & 1) << lane;
  return lanes;
}

template <class T> inline T from_word(u64 word) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(word));
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(word);
  else if constexpr (std::is_same_v<T, bool>) return word & 1;
  else return T(word);
}

// A computed NaN has the GPU's canonical bits, whatever its inputs were.
template <class T> inline u64 to_word(T value) {
  if constexpr (std::is_same_v<T, float>) return value != value ? 0x7FFFFFFF : std::bit_cast<u32>(value);
  else if constexpr (std::is_same_v<T, double>) return value != value ? 0xFFF8ull << 48 : std::bit_cast<u64>(value);
  else return u64(value);
}

// An opcode such as "ld.global.v4.u32".
struct Opcode {
  std::vector<std::string> parts;
  const std::string &name() const { return parts[0]; }
  const std::string &type(int from_end = 0) const { return parts[parts.size() - 1 - from_end]; }
  bool has(const char *tag) const { return std::find(parts.begin() + 1, parts.end(), tag) != parts.end(); }
};

// Each of these calls `pick` with a value of the C++ type for a PTX type, or returns null.
template <class F> Handler for_integer(const std::string &type, F pick) {
  if (type == "u32" || type == "b32") return pick(u32());
  if (type == "u64" || type == "b64") return pick(u64());
  if (type == "u16" || type == "b16") return pick(u16());
  return type == "s32" ? pick(s32()) : type == "s64" ? pick(s64()) : type == "s16" ? pick(s16()) : nullptr;
}

template <class F> Handler for_integer_or_byte(const std::string &type, F pick) {
  return type == "u8" || type == "b8" ? pick(u8()) : type == "s8" ? pick(s8()) : for_integer(type, pick);
}

template <class F> Handler for_float(const std::string &type, F pick) {
  return type == "f32" ? pick(float()) : type == "f64" ? pick(double()) : nullptr;
}

template <class F> Handler for_number(const std::string &type, F pick) {
  return type[0] == 'f' ? for_float(type, pick) : for_integer(type, pick);
}
