// The instructions that each lane computes alone. A decoder returns null for what it does not know.
#pragma once

#include <cmath>
#include <limits>
#include <utility>

#include "state.h"

template <class F, class R, class... A, size_t... I>
inline void apply(Warp &warp, const Instruction &in, u32 lanes, std::index_sequence<I...>) {
  u64 *out = warp.row(in.operands[0]).lanes;
  const u64 *from[] = {warp.row(in.operands[I + 1]).lanes...};
  auto compute = [&](int lane) { out[lane] = to_word(R(F()(from_word<A>(from[I][lane])...))); };
  if (lanes != ALL_LANES) return each_lane(lanes, compute);
#pragma GCC ivdep
  for (int lane = 0; lane < WARP; lane++) compute(lane);
}

// The handler that gives `function` operands of the types A, and stores an R.
template <class R, class... A, class F> Handler lift(F) {
  return [](Warp &warp, const Instruction &in, u32 lanes) {
    apply<F, R, A...>(warp, in, lanes, std::index_sequence_for<A...>());
  };
}

#define OF_ONE(result) [](auto a) { return result; }
#define OF_TWO(result) [](auto a, auto b) { return result; }
#define OF_THREE(result) [](auto a, auto b, auto c) { return result; }

template <class T> constexpr u32 BITS = 8 * sizeof(T);
template <class T> using Twice = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;

template <class T> T extract_field(T word, u8 start, u8 length) {
  if (!length) return 0;
  u32 first = std::min<u32>(start, BITS<T>), end = std::min<u32>(start + length, BITS<T>);
  return (Twice<T>(word) << (128 - end) >> (128 - end)) >> first;
}

template <class T> T insert_field(T field, T word, u8 start, u8 length) {
  if (start >= BITS<T>) return word;
  T mask = ((Twice<u64>(1) << std::min<u32>(length, 64)) - 1) << start;
  return (word & ~mask) | (field << start & mask);
}

inline u32 permute(u32 low, u32 high, u32 choices) {
  u32 result = 0;
  for (int i = 0; i < 4; i++, choices >>= 4) {
    u8 byte = (u64(high) << 32 | low) >> 8 * (choices & 7);
    result |= u32(choices & 8 ? u8(s8(byte) >> 7) : byte) << 8 * i;
  }
  return result;
}

template <class T> Handler decode_integer(const Opcode &op) {
  using U = std::make_unsigned_t<T>;
  const std::string &name = op.name();
  if (op.has("sat") || op.has("cc")) return nullptr;
  if (name == "add") return lift<U, U, U>(OF_TWO(a + b));
  if (name == "sub") return lift<U, U, U>(OF_TWO(a - b));
  if (name == "mul" && op.has("lo")) return lift<U, U, U>(OF_TWO(a * b));
  if (name == "mad" && op.has("lo")) return lift<U, U, U, U>(OF_THREE(a * b + c));
  if (name == "mul" && op.has("wide")) return lift<s64, T, T>(OF_TWO(s64(a) * s64(b)));
  if (name == "mad" && op.has("wide")) return lift<s64, T, T, s64>(OF_THREE(s64(a) * s64(b) + c));
  if (name == "mul" && op.has("hi")) return lift<T, T, T>(OF_TWO(Twice<T>(a) * b >> BITS<T>));
  if (name == "div") return lift<T, T, T>(OF_TWO(b ? Twice<T>(a) / b : -1));
  if (name == "rem") return lift<T, T, T>(OF_TWO(b ? Twice<T>(a) % b : -1));
  if (name == "min") return lift<T, T, T>(OF_TWO(a < b ? a : b));
  if (name == "max") return lift<T, T, T>(OF_TWO(a > b ? a : b));
  if (name == "neg") return lift<U, U>(OF_ONE(-a));
  if (name == "abs") return lift<T, T>(OF_ONE(a < 0 ? -a : a));
  if (name == "shl") return lift<U, U, u32>(OF_TWO(b < BITS<T> ? a << b : 0));
  if (name == "shr") return lift<T, T, u32>(OF_TWO(b < BITS<T> ? a >> b : a < 0 ? T(-1) : T(0)));
  if (name == "popc") return lift<u32, U>(OF_ONE(std::popcount(a)));
  if (name == "clz") return lift<u32, U>(OF_ONE(std::countl_zero(a)));
  if (name == "bfe") return lift<T, T, u8, u8>(OF_THREE(extract_field(a, b, c)));
  if (name == "bfi") return lift<U, U, U, u8, u8>([](auto... all) { return insert_field(all...); });
  if (name == "brev") return lift<U, U>([](U word) {
    U result = 0;
    for (u32 bit = 0; bit < BITS<T>; bit++) result = result << 1 | (word >> bit & 1);
    return result;
  });
  if (name == "bfind" && !std::is_signed_v<T>) {
    if (op.has("shiftamt")) return lift<u32, U>(OF_ONE(a ? std::countl_zero(a) : -1));
    return lift<u32, U>(OF_ONE(std::bit_width(a) - 1));
  }
  return nullptr;
}

template <class T> Handler decode_float(const Opcode &op) {
  const std::string &name = op.name();
  if (op.parts.size() > 2u + op.has("rn")) return nullptr;  // Other roundings, and approximations.
  if (name == "add") return lift<T, T, T>(OF_TWO(a + b));
  if (name == "sub") return lift<T, T, T>(OF_TWO(a - b));
  if (name == "mul") return lift<T, T, T>(OF_TWO(a * b));
  if (name == "div") return lift<T, T, T>(OF_TWO(a / b));
  if (name == "fma") return lift<T, T, T, T>(OF_THREE(std::fma(a, b, c)));
  if (name == "min") return lift<T, T, T>(OF_TWO(a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b)));
  if (name == "max") return lift<T, T, T>(OF_TWO(a == b ? (std::signbit(a) ? b : a) : std::fmax(a, b)));
  if (name == "rcp") return lift<T, T>(OF_ONE(1 / a));
  if (name == "sqrt") return lift<T, T>(OF_ONE(std::sqrt(a)));
  if (name == "neg") return lift<T, T>(OF_ONE(-a));
  if (name == "abs") return lift<T, T>(OF_ONE(std::fabs(a)));
  return nullptr;
}

template <class T> Handler decode_comparison(const std::string &test) {
  if (test == "eq") return lift<bool, T, T>(OF_TWO(a == b));
  if (test == "ne") return lift<bool, T, T>(OF_TWO((a < b) | (a > b)));
  if (test == "lt" || test == "lo") return lift<bool, T, T>(OF_TWO(a < b));
  if (test == "le" || test == "ls") return lift<bool, T, T>(OF_TWO(a <= b));
  if (test == "gt" || test == "hi") return lift<bool, T, T>(OF_TWO(a > b));
  if (test == "ge" || test == "hs") return lift<bool, T, T>(OF_TWO(a >= b));
  if constexpr (std::is_floating_point_v<T>) {
    if (test == "equ") return lift<bool, T, T>(OF_TWO(!(a < b || a > b)));
    if (test == "neu") return lift<bool, T, T>(OF_TWO(a != b));
    if (test == "ltu") return lift<bool, T, T>(OF_TWO(!(a >= b)));
    if (test == "leu") return lift<bool, T, T>(OF_TWO(!(a > b)));
    if (test == "gtu") return lift<bool, T, T>(OF_TWO(!(a <= b)));
    if (test == "geu") return lift<bool, T, T>(OF_TWO(!(a < b)));
    if (test == "num") return lift<bool, T, T>(OF_TWO(a == a && b == b));
    if (test == "nan") return lift<bool, T, T>(OF_TWO(a != a || b != b));
  }
  return nullptr;
}

template <class To, class From> To saturated(From value) {
  using Limits = std::numeric_limits<To>;
  if (value != value) return sizeof(To) == 8 || sizeof(From) == 8 ? To(1) << (BITS<To> - 1) : 0;
  return value <= From(Limits::min()) ? Limits::min() : value >= From(Limits::max()) ? Limits::max() : To(value);
}

template <class From> Handler decode_from_float(const Opcode &op) {
  const std::string &to = op.type(1);
  if (to == op.type()) {
    if (op.has("rzi")) return lift<From, From>(OF_ONE(std::trunc(a)));
    if (op.has("rmi")) return lift<From, From>(OF_ONE(std::floor(a)));
    if (op.has("rpi")) return lift<From, From>(OF_ONE(std::ceil(a)));
    return op.has("rni") ? lift<From, From>(OF_ONE(std::nearbyint(a))) : nullptr;
  }
  if (op.has("rzi"))
    return for_integer_or_byte(to, []<class To>(To) { return lift<To, From>(OF_ONE(saturated<To>(a))); });
  if (op.parts.size() > 3u + op.has("rn")) return nullptr;
  if (to == "f16") return lift<u16, From>(OF_ONE(a != a ? 0x7FFF : std::bit_cast<u16>(_Float16(a))));
  return for_float(to, []<class To>(To) { return lift<To, From>(OF_ONE(a)); });
}

inline Handler decode_conversion(const Opcode &op) {
  const std::string &to = op.type(1), &from = op.type();
  if (op.has("sat") || op.has("ftz")) return nullptr;
  if (from == "f16") return to == "f32" ? lift<float, u16>(OF_ONE(std::bit_cast<_Float16>(a))) : nullptr;
  if (from[0] == 'f') return for_float(from, [&]<class From>(From) { return decode_from_float<From>(op); });
  return for_integer_or_byte(from, [&]<class From>(From) {
    auto plain = []<class To>(To) { return lift<To, From>(OF_ONE(a)); };
    return op.has("rn") ? for_float(to, plain) : for_integer_or_byte(to, plain);
  });
}

// `mov` with braces on one side, which joins or splits a register.
template <bool JOIN, int BITS> void repack(Warp &warp, const Instruction &in, u32 lanes) {
  int parts = in.count - 1, width = BITS / parts;
  each_lane(lanes, [&](int lane) {
    u64 whole = JOIN ? 0 : warp.row(in.operands[parts])[lane];
    for (int part = 0; part < parts; part++) {
      u64 &field = warp.row(in.operands[part + JOIN])[lane];
      if (JOIN) whole |= (field & ((1ull << width) - 1)) << part * width;
      else field = whole >> part * width;
    }
    if (JOIN) warp.row(in.operands[0])[lane] = whole;
  });
}

inline Handler decode_funnel_shift(const Opcode &op) {
  if (!op.has("wrap")) return nullptr;
  if (op.has("l")) return lift<u32, u32, u32, u32>(OF_THREE((u64(b) << 32 | a) << (c & 31) >> 32));
  return lift<u32, u32, u32, u32>(OF_THREE((u64(b) << 32 | a) >> (c & 31)));
}

inline Handler decode_arithmetic(const Opcode &op, const Instruction &in) {
  const std::string &name = op.name(), &type = op.type();
  if (name == "mov" && in.count > 2) {
    bool join = in.text.find('{') > in.text.find(',');
    if (type == "b32") return join ? repack<true, 32> : repack<false, 32>;
    return type != "b64" ? nullptr : join ? repack<true, 64> : repack<false, 64>;
  }
  // Only the bits of a register's own type are ever read, so these need not know it.
  if (name == "mov") return lift<u64, u64>(OF_ONE(a));
  if (name == "and") return lift<u64, u64, u64>(OF_TWO(a & b));
  if (name == "or") return lift<u64, u64, u64>(OF_TWO(a | b));
  if (name == "xor") return lift<u64, u64, u64>(OF_TWO(a ^ b));
  if (name == "not") return lift<u64, u64>(OF_ONE(~a));
  if (name == "selp") return lift<u64, u64, u64, u64>(OF_THREE(b ^ ((a ^ b) & -(c & 1))));
  if (name == "cvt") return decode_conversion(op);
  if (name == "shf") return decode_funnel_shift(op);
  if (name == "prmt" && op.parts.size() == 2) return lift<u32, u32, u32, u32>(OF_THREE(permute(a, b, c)));
  if (name == "copysign" && type == "f32") return lift<u32, u32, u32>(OF_TWO((a & 1u << 31) | b << 1 >> 1));
  if (name == "copysign" && type == "f64") return lift<u64, u64, u64>(OF_TWO((a & 1ull << 63) | b << 1 >> 1));
  if (name == "setp" && in.count == 3 && op.parts.size() == 3)
    return for_number(type, [&]<class T>(T) { return decode_comparison<T>(op.parts[1]); });
  if (type[0] == 'f') return for_float(type, [&]<class T>(T) { return decode_float<T>(op); });
  return for_integer(type, [&]<class T>(T) { return decode_integer<T>(op); });
}
