// The state of one launch. Every register is 32 lanes of 64 bits; a reader truncates to its type.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Lanes = std::array<u64, 32>;

constexpr u32 kAllLanes = ~0u;
constexpr u32 kSharedBase = 1024;         // SHARED_BASE in assembler.py
constexpr u64 kLocalWindow = 1ull << 62;  // marks a generic address as a thread's own

#define FOR_LANES(lane, mask) \
  for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Extent {
  u64 start, end;
};

// The memory that a thread block can reach.
struct Block {
  std::vector<u8> shared;
  std::vector<Extent> storages;  // of the kernel's arguments
  const u8* parameters;

  u8* in_shared(u64 address, u32 bytes) {
    const u32 at = u32(address) - kSharedBase;
    if (u64(at) + bytes > shared.size()) throw Fault("shared memory out of bounds");
    if (at % bytes) throw Fault("misaligned shared address");
    return &shared[at];
  }

  u8* in_global(u64 address, u32 bytes, u32 alignment) {
    if (address % alignment) throw Fault("misaligned global address");
    for (const Extent& storage : storages)
      if (address >= storage.start && address + bytes <= storage.end)
        return reinterpret_cast<u8*>(address);
    throw Fault("global address outside every argument's storage");
  }
};

// One lane's cp.async, until it is waited for.
struct Copy {
  u8 *to, data[16];
  u32 bytes;
};

// Lanes that stand at the same instruction.
struct Path {
  u32 at, mask;
};

struct Warp {
  std::vector<Lanes> registers;
  std::vector<u8> local;  // each lane's own memory, one after the other
  std::vector<Path> paths;
  std::vector<std::vector<Copy>> copies;  // groups in flight; the last is still open
  Block* block;
  u32 index;
  bool carry[32];

  Lanes& operator[](int number) { return registers[number]; }
};

struct Operand {
  std::vector<int> registers;  // constants have registers too
  i64 offset;                  // of an address, or a label's instruction
};

// What an instruction does to the lanes in a mask.
using Action = std::function<void(Warp&, u32)>;

struct Instruction {
  enum Flow { kPlain, kWholeWarp, kBranch, kBarrier, kExit } flow = kPlain;
  std::vector<std::string> words;  // "ld.global.b32" gives three
  std::vector<Operand> operands;
  int guard;  // the predicate's register, or -1
  bool negated;
  Action action;

  bool is(const char* name) const { return words[0] == name; }
  bool has(const char* word) const { return std::ranges::count(words, word); }
  // An operand's register. Past the last operand it is the last one's, which is safe to read.
  int reg(size_t operand) const {
    return operands[std::min(operand, operands.size() - 1)].registers.at(0);
  }
};

inline float as_float(u64 bits) { return std::bit_cast<float>(u32(bits)); }
inline u64 bits_of(float x) { return x == x ? std::bit_cast<u32>(x) : 0x7FFFFFFF; }
inline float from_half(u64 bits) { return std::bit_cast<_Float16>(u16(bits)); }
inline float from_bfloat(u64 bits) { return as_float(bits << 16); }
inline u64 to_half(double x) { return x == x ? std::bit_cast<u16>(_Float16(x)) : 0x7FFF; }
inline u64 to_bfloat(float x) {
  const u32 bits = std::bit_cast<u32>(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FFF;
}

// Each returns an empty action for an instruction that is not its own.
Action arithmetic(Instruction&);
Action memory(Instruction&);
Action collective(Instruction&);
