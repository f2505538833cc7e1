// A weight or a bias of every expert, wherever each one's lies.
#pragma once

#include <vector>

#include "tensor.h"

namespace fk {

// An expert's own part has kRank axes, and is contiguous. A bias counts as a single row.
template <int kRank>
struct PerExpert {
  PerExpert() = default;

  // From one tensor that stacks all experts. None stays absent.
  PerExpert(In stacked) : dtype(stacked.dtype), first(stacked.as<char>()) {
    if (!stacked) return;
    rows = kRank == 2 ? stacked.size[stacked.rank - 2] : 1;
    columns = stacked.size[stacked.rank - 1];
    bytes = rows * columns * stacked.element_bytes();
  }

  explicit operator bool() const { return dtype != DType::kNone; }

  char* address(int64_t expert) const {
    return table.empty() ? first + expert * bytes : table[expert];
  }

  DType dtype = DType::kNone;
  char* first = nullptr;
  int64_t rows = 0, columns = 0, bytes = 0;  // of one expert's part
  std::vector<char*> table;                  // expert -> its address, if they are not stacked
};

// How kernels take them.
using Weights = const PerExpert<2>&;
using Biases = const PerExpert<1>&;

}  // namespace fk
