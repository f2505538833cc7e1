// Walking the rows of a plan.
#pragma once

#include <cstring>

#include "cpu/parallel.h"
#include "routing.h"

namespace fk::FK_ISA {

// Zeroes every row that its choice does not claim, so each row is written whatever the plan holds.
inline void zero_unused_rows(In slots, In choices, Out rows) {
  const int64_t bytes = rows.size[1] * rows.element_bytes();
  if (bytes == 0) return;
  const int64_t count = slots.numel();
  parallel_for(rows.size[0], 4, [&](int64_t row) {
    const int64_t choice = choices.as<int64_t>()[row];
    if (!within(choice, count) || slots.as<int64_t>()[choice] != row)
      std::memset(rows.as<char>() + row * bytes, 0, bytes);
  });
}

// Asks for the start of the rows of a token that comes soon. A plan's rows form k streams for each
// expert, which are too many for the processor to follow by itself.
template <bool kForWriting = false>
inline __attribute__((always_inline)) void prefetch_ahead(In slots, int64_t token, In rows) {
  constexpr int64_t kRowsAhead = 16, kMostBytes = 512;
  const int64_t k = slots.size[1], bytes = rows.size[1] * rows.element_bytes();
  const int64_t first = token * k + kRowsAhead, end = std::min(first + k, slots.size[0] * k);
  for (int64_t choice = first; choice < end; ++choice) {
    const int64_t row = slots.as<int64_t>()[choice];
    if (bytes == 0 || !within(row, rows.size[0])) continue;
    for (int64_t byte = 0; byte < std::min(bytes + 63, kMostBytes); byte += 64)
      __builtin_prefetch(rows.as<char>() + row * bytes + std::min(byte, bytes - 1), kForWriting);
  }
}

// Calls body(choice, row) for each of a token's choices that has one of the `rows` rows.
template <class Body>
void for_each_kept(In slots, int64_t token, int64_t rows, Body&& body) {
  const int64_t k = slots.size[1];
  for (int64_t choice = token * k; choice < (token + 1) * k; ++choice)
    if (const int64_t row = slots.as<int64_t>()[choice]; within(row, rows)) body(choice, row);
}

}  // namespace fk::FK_ISA
