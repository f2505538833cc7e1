// Instructions that each lane does alone. Approximate ones (ex2, div.full) are computed exactly.
#include <limits>

#include "machine.h"

namespace {

// The result is f(a, b, c, d) of the instruction's first four inputs.
template <class F>
Action lanewise(const Instruction& in, F f) {
  const int to = in.reg(0), a = in.reg(1), b = in.reg(2), c = in.reg(3), d = in.reg(4);
  return [=](Warp& warp, u32 mask) {
    Lanes* r = warp.registers.data();
    if (mask == kAllLanes) {
#pragma GCC ivdep
      for (int lane = 0; lane < 32; lane++)
        r[to][lane] = f(r[a][lane], r[b][lane], r[c][lane], r[d][lane]);
    } else {
      FOR_LANES(lane, mask) r[to][lane] = f(r[a][lane], r[b][lane], r[c][lane], r[d][lane]);
    }
  };
}
#define ON_BITS(expression) \
  lanewise(in, [=](u64 a, u64 b, u64 c, u64) -> u64 { return expression; })

// A comparison is the set of outcomes that make it true.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
bool compare(int outcomes, T a, T b) {
  return outcomes & ((a < b) * kLess | (a == b) * kEqual | (a > b) * kGreater |
                     (a != a || b != b) * kUnordered);
}

int comparison(const std::string& name) {
  static const std::pair<std::string, int> ordered[] = {{"lt", kLess},
                                                        {"le", kLess | kEqual},
                                                        {"gt", kGreater},
                                                        {"ge", kGreater | kEqual},
                                                        {"lo", kLess},
                                                        {"ls", kLess | kEqual},
                                                        {"hi", kGreater},
                                                        {"hs", kGreater | kEqual},
                                                        {"eq", kEqual},
                                                        {"ne", kLess | kGreater},
                                                        {"num", kLess | kEqual | kGreater}};
  for (const auto& [word, outcomes] : ordered) {
    if (name == word) return outcomes;
    if (name == word + "u") return outcomes | kUnordered;
  }
  return kUnordered;  // "nan"
}

template <class T>
Action integer(const Instruction& in) {
  using Wide =
      std::conditional_t<sizeof(T) == 8,
                         std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                         std::conditional_t<std::is_signed_v<T>, i64, u64>>;
  using Unsigned = std::make_unsigned_t<T>;
  static constexpr u32 kBits = 8 * sizeof(T);
  if (in.has("sat") || in.has("relu")) return {};
  if (in.is("add")) return ON_BITS(a + b);
  if (in.is("sub")) return ON_BITS(a - b);
  if (in.is("neg")) return ON_BITS(-a);
  if (in.is("and")) return ON_BITS(a & b);
  if (in.is("or")) return ON_BITS(a | b);
  if (in.is("xor")) return ON_BITS(a ^ b);
  if (in.is("not")) return ON_BITS(~a);
  if (in.is("abs")) return ON_BITS(T(a) < 0 ? -a : a);
  if (in.is("min")) return ON_BITS(std::min(T(a), T(b)));
  if (in.is("max")) return ON_BITS(std::max(T(a), T(b)));
  if (in.is("div")) return ON_BITS(T(b) ? Wide(T(a)) / T(b) : Wide(-1));
  if (in.is("rem")) return ON_BITS(T(b) ? Wide(T(a)) % T(b) : Wide(-1));
  if (in.is("shl")) return ON_BITS(u32(b) < kBits ? a << u32(b) : 0);
  if (in.is("shr")) return ON_BITS(Wide(T(a)) >> std::min(u32(b), kBits));
  if (in.is("popc")) return ON_BITS(std::popcount(Unsigned(a)));
  if (in.is("clz")) return ON_BITS(std::countl_zero(Unsigned(a)));
  if (in.is("mul") || in.is("mad")) {
    u64 add = in.is("mad") ? ~0ull : 0;
    if (in.has("lo")) return ON_BITS(a * b + (c & add));
    if (in.has("hi")) return ON_BITS((Wide(T(a)) * T(b) >> kBits) + (c & add));
    return ON_BITS(Wide(T(a)) * T(b) + (c & add));
  }
  if (in.is("setp") && in.operands.size() == 3)
    return lanewise(in, [outcomes = comparison(in.words[1])](u64 a, u64 b, u64, u64) -> u64 {
      return compare(outcomes, T(a), T(b));
    });
  if (in.is("bfe"))
    return lanewise(in, [](u64 a, u64 at, u64 length, u64) -> u64 {
      u32 from = std::min<u32>(u8(at), kBits), n = std::min<u32>(u8(length), kBits),
          up = 8 * sizeof(Wide) - n;
      return n ? Wide(Wide(T(a)) >> from << up) >> up : 0;
    });
  if (in.is("bfi"))
    return lanewise(in, [](u64 a, u64 b, u64 at, u64 length) -> u64 {
      u64 field = (u8(length) < 64 ? (1ull << u8(length)) - 1 : ~0ull) << u8(at);
      return (b & ~field) | (a << u8(at) & field);
    });
  if (in.is("shf")) {
    bool left = in.has("l"), wrap = in.has("wrap");
    return lanewise(in, [=](u64 a, u64 b, u64 c, u64) -> u64 {
      u64 both = b << 32 | u32(a), n = wrap ? c & 31 : std::min(u32(c), 32u);
      return left ? both << n >> 32 : both >> n;
    });
  }
  if (in.is("prmt") && in.words.size() == 2)
    return lanewise(in, [](u64 a, u64 b, u64 c, u64) {
      u64 both = b << 32 | u32(a), result = 0;
      for (int i = 0; i < 4; i++) {
        u8 choice = c >> 4 * i, byte = both >> 8 * (choice & 7);
        result |= u64(choice & 8 ? u8(int8_t(byte) >> 7) : byte) << 8 * i;
      }
      return result;
    });
  return {};
}

// The floating formats.
struct Single {
  static float read(u64 x) { return as_float(x); }
  static u64 write(float x) { return bits_of(x); }
};
struct Flushed {  // float32 without subnormals
  static float flush(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }
  static float read(u64 x) { return flush(as_float(x)); }
  static u64 write(float x) { return bits_of(flush(x)); }
};
struct Double {
  static double read(u64 x) { return std::bit_cast<double>(x); }
  static u64 write(double x) { return std::bit_cast<u64>(x); }
};
struct Half {
  static float read(u64 x) { return from_half(x); }
  static u64 write(float x) { return to_half(x); }
};
struct Bfloat {
  static float read(u64 x) { return from_bfloat(x); }
  static u64 write(float x) { return to_bfloat(x); }
};

// kPair is the bits of each of two packed numbers, or 0 for a single one.
template <class Format, int kPair = 0>
Action floating(const Instruction& in) {
  auto apply = [&](auto f) {
    return lanewise(in, [f](u64 a, u64 b, u64 c, u64) {
      auto one = [&](int shift) {
        return Format::write(
            f(Format::read(a >> shift), Format::read(b >> shift), Format::read(c >> shift)));
      };
      return kPair ? one(0) | one(kPair) << kPair : one(0);
    });
  };
#define ON_FLOATS(expression) \
  apply([](auto a, auto b, auto c) -> decltype(a) { return expression; })
  if (in.has("sat") || in.has("relu") || in.has("xorsign") || in.has("rz") || in.has("rm") ||
      in.has("rp"))
    return {};
  if (in.is("add")) return ON_FLOATS(a + b);
  if (in.is("sub")) return ON_FLOATS(a - b);
  if (in.is("mul")) return ON_FLOATS(a * b);
  if (in.is("div")) return ON_FLOATS(a / b);
  if (in.is("fma") || in.is("mad")) return ON_FLOATS(std::fma(a, b, c));
  if (in.is("neg")) return ON_FLOATS(-a);
  if (in.is("abs")) return ON_FLOATS(std::fabs(a));
  if (in.is("copysign")) return ON_FLOATS(std::copysign(b, a));
  if (in.is("min") && in.operands.size() == 3)
    return in.has("NaN") ? ON_FLOATS(a != a || a < b ? a : b) : ON_FLOATS(b != b || a < b ? a : b);
  if (in.is("max") && in.operands.size() == 3)
    return in.has("NaN") ? ON_FLOATS(a != a || a > b ? a : b) : ON_FLOATS(b != b || a > b ? a : b);
  if (in.is("min") && !in.has("NaN") && !in.has("abs"))
    return ON_FLOATS(std::fmin(std::fmin(a, b), c));
  if (in.is("max") && !in.has("NaN") && !in.has("abs"))
    return ON_FLOATS(std::fmax(std::fmax(a, b), c));
  if (in.is("rcp")) return ON_FLOATS(1 / a);
  if (in.is("sqrt")) return ON_FLOATS(std::sqrt(a));
  if (in.is("rsqrt")) return ON_FLOATS(1 / std::sqrt(a));
  if (in.is("ex2")) return ON_FLOATS(std::exp2(a));
  if (in.is("lg2")) return ON_FLOATS(std::log2(a));
  if (in.is("sin")) return ON_FLOATS(std::sin(a));
  if (in.is("cos")) return ON_FLOATS(std::cos(a));
  if (in.is("tanh")) return ON_FLOATS(std::tanh(a));
  if (in.is("setp") && in.operands.size() == 3) {
    int outcomes = comparison(in.words[1]);
    if (!kPair) return ON_BITS(compare(outcomes, Format::read(a), Format::read(b)));
    return [outcomes, d = in.operands[0].registers, a = in.reg(1), b = in.reg(2)](Warp& warp,
                                                                                  u32 mask) {
      for (int i : {0, 1})
        FOR_LANES(lane, mask)
        warp[d[i]][lane] = compare(outcomes, Format::read(warp[a][lane] >> 16 * i),
                                   Format::read(warp[b][lane] >> 16 * i));
    };
  }
  return {};
}

// From sm_100 on, add, sub and fma take 16-bit factors or a 16-bit first term, and a float32 sum.
template <class Format>
Action mixed_precision(const Instruction& in) {
  if (in.has("sat") || in.has("rz") || in.has("rm") || in.has("rp")) return {};
  if (in.is("add")) return ON_BITS(bits_of(Format::read(a) + as_float(b)));
  if (in.is("sub")) return ON_BITS(bits_of(Format::read(a) - as_float(b)));
  if (in.is("fma"))
    return ON_BITS(bits_of(std::fma(Format::read(a), Format::read(b), as_float(c))));
  return {};
}

// A type of `cvt`, such as "s32" or "bf16".
struct Type {
  enum Kind { kInteger, kHalf, kBfloat, kSingle, kDouble } kind;
  bool is_signed;
  int spare_bits = 0;  // of an integer's 64

  explicit Type(const std::string& name) : is_signed(name[0] == 's') {
    kind = name == "f16"    ? kHalf
           : name == "bf16" ? kBfloat
           : name == "f32"  ? kSingle
           : name == "f64"  ? kDouble
                            : kInteger;
    if (kind == kInteger) spare_bits = 64 - std::stoi(name.substr(1));
  }

  u64 extend(u64 bits) const {
    return is_signed ? u64(i64(bits << spare_bits) >> spare_bits)
                     : bits << spare_bits >> spare_bits;
  }

  double read(u64 bits) const {
    if (kind == kInteger) return is_signed ? double(i64(extend(bits))) : double(extend(bits));
    if (kind == kDouble) return Double::read(bits);
    return kind == kSingle ? as_float(bits) : kind == kHalf ? from_half(bits) : from_bfloat(bits);
  }

  u64 write(double x) const {
    if (kind == kDouble) return Double::write(x);
    if (kind != kInteger)
      return kind == kSingle ? bits_of(x) : kind == kHalf ? to_half(x) : to_bfloat(x);
    const u64 most = ~0ull >> (spare_bits + is_signed), least = is_signed ? ~most : 0;
    if (x != x) return 0;
    if (x >= double(most)) return most;
    if (x <= double(i64(least))) return least;
    return x < 0 ? u64(i64(x)) : u64(x);
  }
};

Action convert(const Instruction& in) {
  const std::string to = in.words.end()[-2], from = in.words.back();
  if (in.has("rz") || in.has("rm") || in.has("rp") || in.has("relu") || in.has("satfinite"))
    return {};
  if (to[0] == 'e' || from[0] == 'e') return {};  // 8-bit floats
  if (to == "bf16x2") return ON_BITS(to_bfloat(as_float(a)) << 16 | to_bfloat(as_float(b)));
  if (to == "f16x2") return ON_BITS(to_half(as_float(a)) << 16 | to_half(as_float(b)));
  if (to == "tf32") return ON_BITS(std::isfinite(as_float(a)) ? (a + 0x1000) & 0xFFFFE000 : a);
  if (to == "f32" && from == "bf16") return ON_BITS(a << 16);

  const Type source(from), target(to);
  const bool saturate = in.has("sat");
  if (source.kind == Type::kInteger && target.kind == Type::kInteger)
    return saturate ? Action() : ON_BITS(target.extend(source.extend(a)));
  double (*to_whole)(double) = nullptr;
  if (in.has("rni")) to_whole = nearbyint;
  if (in.has("rzi")) to_whole = trunc;
  if (in.has("rmi")) to_whole = floor;
  if (in.has("rpi")) to_whole = ceil;
  return lanewise(in, [=](u64 a, u64, u64, u64) {
    double x = to_whole ? to_whole(source.read(a)) : source.read(a);
    if (saturate && target.kind != Type::kInteger) x = x > 0 ? std::min(x, 1.0) : 0;
    return target.write(x);
  });
}

// add.cc, addc, mad.lo.cc and madc.hi on 32 bits, which libdevice's sine takes for large angles.
Action with_carry(const Instruction& in) {
  bool takes = in.words[0].back() == 'c', gives = in.has("cc"), product = in.words[0][0] == 'm',
       high = in.has("hi");
  if (in.words.back() != "u32" || in.words[0][0] == 's') return {};
  return [=, d = in.reg(0), a = in.reg(1), b = in.reg(2), c = in.reg(3)](Warp& warp, u32 mask) {
    FOR_LANES(lane, mask) {
      u64 x = u32(warp[a][lane]), y = u32(warp[b][lane]);
      u64 sum = (product ? u64(u32(x * y >> 32 * high)) + u32(warp[c][lane]) : x + y) +
                (takes && warp.carry[lane]);
      warp[d][lane] = sum;
      if (gives) warp.carry[lane] = sum >> 32;
    }
  };
}

// A copy, or the packing or unpacking of a vector.
Action move(const Instruction& in) {
  const auto to = in.operands[0].registers, from = in.operands[1].registers;
  if (to.size() == from.size()) return ON_BITS(a);
  const u32 bits = std::stoi(in.words.back().substr(1)) / std::max(to.size(), from.size());
  const u64 used = from.size() == 1 ? ~0ull : ~0ull >> (64 - bits);
  return [=](Warp& warp, u32 mask) {
    FOR_LANES(lane, mask) {
      u64 packed = 0;
      for (size_t i = 0; i < from.size(); i++) packed |= (warp[from[i]][lane] & used) << bits * i;
      for (size_t i = 0; i < to.size(); i++) warp[to[i]][lane] = packed >> bits * i;
    }
  };
}

}  // namespace

Action arithmetic(Instruction& in) {
  const std::string& type = in.words.back();
  if (in.is("mov")) return move(in);
  if (in.is("cvt")) return convert(in);
  if (in.has("cc") || in.is("addc") || in.is("madc")) return with_carry(in);
  if (in.is("cvta") && in.has("global")) return ON_BITS(a);
  if (in.is("cvta") && in.has("local")) return ON_BITS(a ^ kLocalWindow);
  if (in.is("selp")) return ON_BITS(c & 1 ? a : b);
  if (in.is("lop3"))
    return lanewise(in, [](u64 a, u64 b, u64 c, u64 table) {
      u64 result = 0;
      for (int i = 0; i < 8; i++)
        result |= -(table >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
      return result;
    });
  if (type == "s16") return integer<int16_t>(in);
  if (type == "s32") return integer<int32_t>(in);
  if (type == "s64") return integer<i64>(in);
  if (type == "u16" || type == "b16") return integer<u16>(in);
  if (type == "u32" || type == "b32" || type == "pred") return integer<u32>(in);
  if (type == "u64" || type == "b64") return integer<u64>(in);
  if (type == "f32") return in.has("ftz") ? floating<Flushed>(in) : floating<Single>(in);
  if (type == "f32x2") return in.has("ftz") ? floating<Flushed, 32>(in) : floating<Single, 32>(in);
  if (type == "f64") return floating<Double>(in);
  if (type == "f16" && in.has("f32")) return mixed_precision<Half>(in);
  if (type == "bf16" && in.has("f32")) return mixed_precision<Bfloat>(in);
  if (type == "f16") return floating<Half>(in);
  if (type == "bf16") return floating<Bfloat>(in);
  if (type == "f16x2") return floating<Half, 16>(in);
  if (type == "bf16x2") return floating<Bfloat, 16>(in);
  return {};
}
