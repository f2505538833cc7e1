// Loads, stores and copies, with their bounds and alignment.
#include "machine.h"

namespace {

enum Space { kGlobal, kShared, kLocal, kParameter };

Space space_of(const Instruction& in) {
  if (in.has("shared")) return kShared;
  if (in.has("local")) return kLocal;
  return in.has("param") ? kParameter : kGlobal;
}

u8* locate(Warp& warp, Space space, u32 lane, u64 address, u32 bytes) {
  if (space == kGlobal && address >> 32 == kLocalWindow >> 32)
    return locate(warp, kLocal, lane, address ^ kLocalWindow, bytes);
  if (space == kGlobal) return warp.block->in_global(address, bytes, bytes);
  if (space == kShared) return warp.block->in_shared(address, bytes);
  if (space == kParameter) return const_cast<u8*>(warp.block->parameters) + address;
  const size_t share = warp.local.size() / 32;
  if (address + bytes > share) throw Fault("local memory out of bounds");
  return &warp.local[lane * share + address];
}

template <class T>
Action load_or_store(const Instruction& in) {
  const bool load = in.is("ld");
  const Space space = space_of(in);
  const Operand at = in.operands[load];
  const std::vector<int> values = in.operands[!load].registers;
  return [=](Warp& warp, u32 mask) {
    const Lanes base = warp[at.registers[0]];  // a copy, since a load may overwrite it
    const u32 bytes = sizeof(T) * values.size();
    FOR_LANES(lane, mask) {
      T* cell = reinterpret_cast<T*>(locate(warp, space, lane, base[lane] + at.offset, bytes));
      for (int value : values) {
        if (load)
          warp[value][lane] = *cell++;
        else
          *cell++ = warp[value][lane];
      }
    }
  };
}

// Integer additions only: a float atomic would give other bits on every run.
Action atomic_add(const Instruction& in) {
  const std::string& type = in.words.back();
  if (!in.has("add") || (type[0] != 'u' && type[0] != 's')) return {};
  const bool returns = in.is("atom");
  const Operand at = in.operands[returns];
  const u32 bytes = type.ends_with("64") ? 8 : 4;
  return [=, space = space_of(in), result = in.reg(0), term = in.reg(returns + 1)](Warp& warp,
                                                                                   u32 mask) {
    FOR_LANES(lane, mask) {
      u8* cell = locate(warp, space, lane, warp[at.registers[0]][lane] + at.offset, bytes);
      u64 old = 0;
      memcpy(&old, cell, bytes);
      const u64 sum = old + warp[term][lane];
      memcpy(cell, &sum, bytes);
      if (returns) warp[result][lane] = old;
    }
  };
}

void finish_copies(Warp& warp, size_t groups_left) {
  while (warp.copies.size() > 1 + groups_left) {
    for (const Copy& copy : warp.copies.front()) memcpy(copy.to, copy.data, copy.bytes);
    warp.copies.erase(warp.copies.begin());
  }
}

// The target is NaN until the copy is waited for, so a missing wait or barrier shows.
Action copy_async(const Instruction& in) {
  if (in.has("bulk") || in.has("mbarrier")) return {};
  if (in.has("commit_group")) return [](Warp& warp, u32) { warp.copies.emplace_back(); };
  if (in.has("wait_group"))
    return [left = in.reg(0)](Warp& warp, u32) { finish_copies(warp, warp[left][0]); };
  if (in.has("wait_all"))
    return [](Warp& warp, u32) {
      warp.copies.emplace_back();
      finish_copies(warp, 0);
    };
  const Operand to = in.operands[0], from = in.operands[1];
  const int size = in.reg(2), source_size = in.reg(3);  // the rest is filled with zeros
  return [=](Warp& warp, u32 mask) {
    const u32 bytes = warp[size][0];
    FOR_LANES(lane, mask) {
      Copy copy{warp.block->in_shared(warp[to.registers[0]][lane] + to.offset, bytes), {}, bytes};
      if (const u32 given = warp[source_size][lane]) {
        const u64 source = warp[from.registers[0]][lane] + from.offset;
        memcpy(copy.data, warp.block->in_global(source, given, bytes), given);
      }
      memset(copy.to, 0xFF, bytes);
      warp.copies.back().push_back(copy);
    }
  };
}

// ldmatrix and stmatrix: 8 x 8 tiles of 16 bits, whose rows the lanes point at.
Action load_or_store_matrices(Instruction& in) {
  if (!in.has("m8n8") || !in.has("b16")) return {};
  in.flow = Instruction::kWholeWarp;
  const bool load = in.is("ldmatrix"), transposed = in.has("trans");
  const Operand at = in.operands[load];
  const std::vector<int> values = in.operands[!load].registers;
  return [=](Warp& warp, u32) {
    const Lanes base = warp[at.registers[0]];
    for (size_t tile = 0; tile < values.size(); tile++) {
      u16* rows[8];
      for (int i = 0; i < 8; i++)
        rows[i] = reinterpret_cast<u16*>(warp.block->in_shared(base[8 * tile + i] + at.offset, 16));
      for (int lane = 0; lane < 32; lane++) {
        const int row = lane / 4, column = lane % 4 * 2;
        u16& low = transposed ? rows[column][row] : rows[row][column];
        u16& high = transposed ? rows[column + 1][row] : rows[row][column + 1];
        u64& pair = warp[values[tile]][lane];
        if (load) {
          pair = low | u32(high) << 16;
        } else {
          low = pair;
          high = pair >> 16;
        }
      }
    }
  };
}

}  // namespace

Action memory(Instruction& in) {
  if (in.is("cp")) return copy_async(in);
  if (in.is("atom") || in.is("red")) return atomic_add(in);
  if (in.is("ldmatrix") || in.is("stmatrix")) return load_or_store_matrices(in);
  if (!in.is("ld") && !in.is("st")) return {};
  const std::string& type = in.words.back();
  if (type == "s8") return load_or_store<int8_t>(in);
  if (type == "s16") return load_or_store<int16_t>(in);
  if (type == "s32") return load_or_store<int32_t>(in);
  if (type.ends_with("64")) return load_or_store<u64>(in);
  if (type.ends_with("32")) return load_or_store<u32>(in);
  if (type.ends_with("16")) return load_or_store<u16>(in);
  return type == "b8" || type == "u8" ? load_or_store<u8>(in) : Action();
}
