// Loads what assembler.py wrote, and runs a grid of it. A warp runs on until a barrier stops it.
#include "machine.h"

#include <sstream>

namespace {

constexpr u64 kMostSteps = 1ull << 32;  // of one block

struct Program {
  std::vector<Instruction> code;
  int current = 0;
  std::string error;
};

Action failing(const char* cause) {
  return [cause](Warp&, u32) { throw Fault(cause); };
}

void decode(Instruction& in) {
  const bool barrier = (in.is("bar") || in.is("barrier")) && in.has("sync") && !in.has("warp");
  if (in.is("bra")) {
    in.flow = Instruction::kBranch;
  } else if (in.is("ret") || in.is("exit")) {
    in.flow = Instruction::kExit;
  } else if (barrier && in.operands.size() == 1) {
    in.flow = Instruction::kBarrier;
  } else if (in.is("fence") || in.is("membar")) {
    in.action = [](Warp&, u32) {};
  } else if (in.is("trap") || in.is("call")) {
    in.action = failing("a trap or a failed assertion");
  } else {
    for (auto family : {collective, memory, arithmetic})
      if ((in.action = family(in))) return;
    in.action = failing("this instruction is not simulated");
  }
}

// Joins the lanes that have met again, and picks the hindmost path that waits for no other.
size_t next_path(const Program& program, std::vector<Path>& paths) {
  std::ranges::sort(paths, {}, &Path::at);
  for (size_t i = paths.size() - 1; i > 0; i--)
    if (paths[i].at == paths[i - 1].at) {
      paths[i - 1].mask |= paths[i].mask;
      paths.erase(paths.begin() + i);
    }
  if (paths.size() == 1) return 0;
  for (size_t i = 0; i < paths.size(); i++) {
    const auto flow = program.code[paths[i].at].flow;
    if (flow != Instruction::kWholeWarp && flow != Instruction::kBarrier) return i;
  }
  throw Fault("a warp's lanes wait at different instructions");
}

u32 guarded_lanes(const Instruction& in, Warp& warp) {
  if (in.guard < 0) return kAllLanes;
  u32 set = 0;
  for (int lane = 0; lane < 32; lane++) set |= u32(warp[in.guard][lane] & 1) << lane;
  return in.negated ? ~set : set;
}

// Returns whether the warp stopped at a barrier, and not at its end.
bool advance(Program& program, Warp& warp, u64& steps) {
  auto& paths = warp.paths;
  while (!paths.empty()) {
    const size_t turn = paths.size() > 1 ? next_path(program, paths) : 0;
    Path& path = paths[turn];
    const Instruction& in = program.code.at(program.current = path.at++);
    if (++steps > kMostSteps) throw Fault("the block does not end");
    const u32 mask = path.mask & guarded_lanes(in, warp);
    if (!mask) continue;
    if (in.flow == Instruction::kBarrier) return true;
    if (in.flow == Instruction::kBranch || in.flow == Instruction::kExit) {
      if (!(path.mask &= ~mask)) paths.erase(paths.begin() + turn);
      if (in.flow == Instruction::kBranch) paths.push_back({u32(in.operands[0].offset), mask});
    } else {
      in.action(warp, mask);
    }
  }
  return false;
}

// The first registers, as SPECIAL in assembler.py lists them.
enum Special { kThread, kLane, kBlock };

void run_block(Program& program, std::vector<Warp>& warps, int index) {
  std::ranges::fill(warps[0].block->shared, 0xFF);  // NaN in every format
  for (Warp& warp : warps) {
    warp.paths = {{0, kAllLanes}};
    warp.copies = {{}};
    warp[kBlock].fill(index);
  }
  u64 steps = 0;
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (Warp& warp : warps) waiting |= advance(program, warp, steps);
  }
}

}  // namespace

extern "C" {

Program* load(const char* text) {
  auto* program = new Program;
  std::istringstream lines(text);
  for (std::string opcode; lines >> opcode;) {
    Instruction in;
    std::istringstream words(opcode);
    for (std::string word; std::getline(words, word, '.');)
      in.words.push_back(word.substr(0, word.find(':')));
    size_t count;
    lines >> in.guard >> in.negated >> count;
    in.operands.resize(count);
    for (Operand& operand : in.operands) {
      lines >> operand.offset >> count;
      operand.registers.resize(count);
      for (int& number : operand.registers) lines >> number;
    }
    decode(in);
    program->code.push_back(in);
  }
  return program;
}

const char* last_error(Program* program) { return program->error.c_str(); }

// Returns -1, or the number of the instruction that faulted.
int run(Program* program, const u64* first_values, int num_registers, int num_blocks, int num_warps,
        int shared_bytes, int local_bytes, const u8* parameters, const Extent* storages,
        int num_storages, int backwards) {
  Block block{std::vector<u8>(shared_bytes), {storages, storages + num_storages}, parameters};
  std::vector<Warp> warps(num_warps);
  for (int i = 0; i < num_warps; i++) {
    Warp& warp = warps[backwards ? num_warps - 1 - i : i];
    warp.registers.resize(num_registers);
    warp.local.resize(32 * local_bytes);
    warp.block = &block;
    warp.index = i;
    for (int number = 0; number < num_registers; number++) warp[number].fill(first_values[number]);
    for (int lane = 0; lane < 32; lane++) {
      warp[kThread][lane] = 32 * i + lane;
      warp[kLane][lane] = lane;
    }
  }
  try {
    for (int i = 0; i < num_blocks; i++)
      run_block(*program, warps, backwards ? num_blocks - 1 - i : i);
  } catch (const std::exception& fault) {
    program->error = fault.what();
    return program->current;
  }
  return -1;
}

}  // extern "C"
