// Instructions that a warp does together: shuffles, votes and tensor-core products.
#include "machine.h"

namespace {

enum Element { kHalf, kBfloat, kTf32 };

inline double element(Element type, u64 bits) {
  return type == kTf32     ? as_float(bits & 0xFFFFE000)
         : type == kBfloat ? from_bfloat(bits)
                           : from_half(bits);
}

// Tensor cores cut a sum off where other units round it.
inline u64 truncated(double x) {
  return bits_of(std::bit_cast<double>(std::bit_cast<u64>(x) >> 29 << 29));
}

// One warp's 16 rows of a product. `put(row or column, k, value)` receives an operand's elements.
struct Product {
  Element type;
  int columns, depth;
  double a[16][16], b[16][256];

  template <class Put>
  void from_registers(Warp& warp, int number, int half, Put put) {
    for (int lane = 0; lane < 32; lane++)
      if (type == kTf32)
        put(lane / 4, lane % 4 + 4 * half, element(type, warp[number][lane]));
      else
        for (int i : {0, 1})
          put(lane / 4, lane % 4 * 2 + 8 * half + i, element(type, warp[number][lane] >> 16 * i));
  }

  void a_from_registers(Warp& warp, const std::vector<int>& registers) {
    for (size_t j = 0; j < registers.size(); j++)
      from_registers(warp, registers[j], j / 2,
                     [&](int row, int k, double x) { a[row + j % 2 * 8][k] = x; });
  }

  // Reads in pieces of 16 bytes, which run along k, or along the rows if `transposed`. The PTX
  // manual gives the descriptor's fields, and the layouts, under "Matrix Descriptor Format".
  template <class Put>
  void from_shared(Warp& warp, u64 descriptor, bool transposed, int first, int count, Put put) {
    if (descriptor >> 49 & 7) throw Fault("a descriptor with a base offset is not simulated");
    const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) << 4; };
    const u32 start = field(0), leading = field(16), stride = field(32), swizzle = descriptor >> 62;
    const u32 span = swizzle ? 256 >> swizzle : 16;  // bytes in a row of the swizzled pattern
    const u32 each = type == kTf32 ? 4 : 8;
    const auto offset = [&](u32 row, u32 k) {
      if (!transposed)
        return row % 8 * span + row / 8 * stride + k / each * (swizzle ? 16 : leading);
      const u32 along_rows = row * 2 % span + row * 2 / span * (swizzle ? leading : stride);
      return along_rows + k % 8 * span + k / 8 * (swizzle ? stride : leading);
    };
    for (int row = first; row < first + count; row += transposed ? 8 : 1)
      for (int k = 0; k < depth; k += transposed ? 1 : each) {
        const u32 at = start + offset(row, k);
        const u8* piece = warp.block->in_shared(at ^ (at >> 7 & (span / 16 - 1)) << 4, 16);
        for (u32 i = 0; i < each; i++) {
          u32 bits = type == kTf32 ? reinterpret_cast<const u32*>(piece)[i]
                                   : reinterpret_cast<const u16*>(piece)[i];
          put(row - first + (transposed ? i : 0), k + (transposed ? 0 : i), element(type, bits));
        }
      }
  }

  // The registers `to` become a @ b, plus the registers `from` if `accumulate`.
  void add(Warp& warp, const std::vector<int>& to, const std::vector<int>& from, bool accumulate) {
    for (int tile = 0; tile < columns / 8; tile++)
      for (int row = 0; row < 16; row++) {
        double sums[8] = {};
        for (int k = 0; k < depth; k++)
          for (int n = 0; n < 8; n++)
            sums[n] = __builtin_fma(a[row][k], b[k][8 * tile + n], sums[n]);
        for (int n = 0; n < 8; n++) {
          int number = 4 * tile + row / 8 * 2 + n % 2, lane = row % 8 * 4 + n / 2;
          warp[to[number]][lane] =
              truncated(sums[n] + (accumulate ? as_float(warp[from[number]][lane]) : 0));
        }
      }
  }
};

// mma takes (d, a, b, c). wgmma takes (d, a, b, add d?, a's sign, b's sign, transposes...), where
// b, and a if it is one register, describe shared memory.
Action product(const Instruction& in) {
  int rows = 0, columns = 0, depth = 0;
  for (const std::string& word : in.words)
    sscanf(word.c_str(), "m%dn%dk%d", &rows, &columns, &depth);
  if (!in.has("f32") || !(in.has("tf32") || in.has("bf16") || in.has("f16"))) return {};
  Element type = in.has("tf32") ? kTf32 : in.has("bf16") ? kBfloat : kHalf;
  return [=, is_wgmma = in.is("wgmma"), operands = in.operands](Warp& warp, u32) {
    Product tile;
    tile.type = type;
    tile.columns = columns;
    tile.depth = depth;
    auto value = [&](size_t i) { return warp[operands[i].registers[0]][0]; };
    auto put_b = [&](int n, int k, double x) { tile.b[k][n] = x; };
    bool in_registers = operands[1].registers.size() > 1;
    if (in_registers) tile.a_from_registers(warp, operands[1].registers);
    if (!is_wgmma) {
      for (size_t j = 0; j < operands[2].registers.size(); j++)
        tile.from_registers(warp, operands[2].registers[j], j, put_b);
      return tile.add(warp, operands[0].registers, operands[3].registers, true);
    }
    if (u32(value(4)) != 1 || u32(value(5)) != 1)
      throw Fault("a negated wgmma operand is not simulated");
    if (!in_registers)
      tile.from_shared(warp, value(1), type != kTf32 && value(6), warp.index % 4 * 16, 16,
                       [&](int row, int k, double x) { tile.a[row][k] = x; });
    tile.from_shared(warp, value(2), type != kTf32 && value(operands.size() - 1), 0, columns,
                     put_b);
    tile.add(warp, operands[0].registers, operands[0].registers, value(3) & 1);
  };
}

Action shuffle(const Instruction& in) {
  const bool up = in.has("up"), down = in.has("down"), butterfly = in.has("bfly");
  const auto results = in.operands[0].registers;  // the value, and maybe whether it was in range
  return [=, value = in.reg(1), steps = in.reg(2), limits = in.reg(3)](Warp& warp, u32 mask) {
    const Lanes source = warp[value];
    FOR_LANES(lane, mask) {
      const int step = warp[steps][lane] & 31, segment = warp[limits][lane] >> 8 & 31;
      const int first = lane & segment, bound = first | (warp[limits][lane] & 31 & ~segment);
      const int other = up          ? lane - step
                        : down      ? lane + step
                        : butterfly ? lane ^ step
                                    : first | (step & ~segment);
      const bool inside = up ? other >= bound : other <= bound;
      warp[results[0]][lane] = source[inside ? other : lane];
      if (results.size() > 1) warp[results[1]][lane] = inside;
    }
  };
}

Action reduce_floats(const Instruction& in) {
  const bool least = in.has("min"), keep_nan = in.has("NaN");
  return [=, result = in.reg(0), value = in.reg(1)](Warp& warp, u32 mask) {
    float total = NAN;
    bool any_nan = false;
    FOR_LANES(lane, mask) {
      const float x = as_float(warp[value][lane]);
      total = least ? std::fmin(total, x) : std::fmax(total, x);
      any_nan |= x != x;
    }
    FOR_LANES(lane, mask) warp[result][lane] = bits_of(keep_nan && any_nan ? NAN : total);
  };
}

// redux and vote.
Action reduce(const Instruction& in) {
  if (in.has("uni") || in.has("abs")) return {};
  if (in.has("f32")) return reduce_floats(in);
  const auto folding = [&](i64 start, i64 (*step)(i64 total, i64 x, u32 lane)) -> Action {
    return [=, is_signed = in.has("s32"), result = in.reg(0), value = in.reg(1)](Warp& warp,
                                                                                 u32 mask) {
      i64 total = start;
      FOR_LANES(lane, mask) {
        const u32 bits = warp[value][lane];
        total = step(total, is_signed ? i64(int32_t(bits)) : i64(bits), lane);
      }
      FOR_LANES(lane, mask) warp[result][lane] = total;
    };
  };
#define FOLD(start, expression) \
  folding(start, [](i64 total, i64 x, u32 lane) -> i64 { return expression; })
  if (in.has("add")) return FOLD(0, total + x);
  if (in.has("min")) return FOLD(INT64_MAX, std::min(total, x));
  if (in.has("max")) return FOLD(INT64_MIN, std::max(total, x));
  if (in.has("xor")) return FOLD(0, total ^ x);
  if (in.has("or") || in.has("any")) return FOLD(0, total | x);
  if (in.has("and") || in.has("all")) return FOLD(-1, total & x);
  return in.has("ballot") ? FOLD(0, total | (x & 1) << lane) : Action();
}

Action elect(const Instruction& in) {
  return [elected = in.operands[0].registers[1]](Warp& warp, u32 mask) {
    FOR_LANES(lane, mask) warp[elected][lane] = lane == 0;
  };
}

Action whole_warp_action(const Instruction& in) {
  if (in.is("mma") || in.has("mma_async")) return product(in);
  if (in.is("shfl")) return shuffle(in);
  if (in.is("redux") || in.is("vote")) return reduce(in);
  if (in.is("elect")) return elect(in);
  // A wgmma is done at once, which leaves nothing for its fences and waits.
  if (in.is("wgmma") || (in.is("bar") && in.has("warp"))) return [](Warp&, u32) {};
  return {};
}

}  // namespace

Action collective(Instruction& in) {
  Action action = whole_warp_action(in);
  if (action) in.flow = Instruction::kWholeWarp;
  return action;
}
