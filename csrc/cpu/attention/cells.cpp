#include "cpu/attention/cells.h"

#include "cpu/shuffles.h"

namespace fk::FK_ISA::attention {
namespace {

// These bits, which are a NaN's, mark a cell that is not observed. An observed value with the very
// same bits is changed into another NaN.
constexpr uint32_t kHole = ~0u;

// Appends the lanes that are no hole, and their slots. It may write a whole vector of each.
FK_INLINE int64_t append(Vec found, int32_t first_slot, float* values, int32_t* slots) {
#ifdef __AVX512F__
  const __mmask16 kept = _mm512_cmpneq_epi32_mask((__m512i)found, _mm512_set1_epi32(kHole));
  store(values, _mm512_maskz_compress_ps(kept, found));
  _mm512_storeu_si512(slots,
                      _mm512_maskz_compress_epi32(kept, (__m512i)(lane_numbers() + first_slot)));
  return __builtin_popcount(kept);
#else
  const IntVec kept = (UintVec)found != kHole;
  if (!any(kept)) return 0;
  int64_t count = 0;
  FK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    values[count] = found[lane];
    slots[count] = first_slot + lane;
    count -= kept[lane];
  }
  return count;
#endif
}

}  // namespace

void Cells::list() {
  if (listed_ == sample_.index) return;
  listed_ = sample_.index;
  const int64_t live = sample_.live.count, channels = p_.channels;
  // Sparse samples get longer blocks, so that a run is worth starting.
  constexpr int64_t kShortestRun = 16;
  const int64_t most = sample_.observed / channels / kShortestRun;
  blocks = std::max<int64_t>(1, std::min(live * p_.tile_width / kBlockWeights, most));

  starts_.reserve(blocks * (channels + 1));
  values.reserve(room());
  slots.reserve(room());
  const int64_t stride = padded(ceil_div(live, blocks)) + kLanes;
  float* const strips = strips_.reserve(p_.team.size * kLanes * stride);
  sample_.centres();  // before the rows below are read, since it reads others
  p_.team.share(blocks, [&](const Range& own) {
    list_blocks(own, {strips + own.index * kLanes * stride, stride});
  });
}

void Cells::list_blocks(const Range& own, Matrix strip) {
  const int64_t channels = p_.channels;
  float* const value = values.data();
  int32_t* const slot = slots.data();
  int64_t place = sample_.cells_before(slots_of(own.first).first) + own.index * kLanes;
  for (int64_t b = own.first; b < own.end; ++b) {
    const Range block = slots_of(b);
    const Matrix rows = sample_.values(block.first, block.count(), own.index);
    int64_t* const starts = &starts_[b * (channels + 1)];
    starts[0] = place;
    for (int64_t c = 0; c < channels; ++c) {
      if (c % kLanes == 0) transpose_strip(block, rows, c, strip);
      const float* const column = strip.row(c % kLanes);
      for (int64_t i = 0; i < block.count(); i += kLanes)
        place += append(load(column + i), block.first + i, value + place, slot + place);
      starts[c + 1] = place;
    }
  }
}

// strip [kLanes, the block's keys] = the channels from c on, with holes.
FK_INLINE void Cells::transpose_strip(const Range& block, Matrix rows, int64_t c, Matrix strip) {
  const Vec centre = load(sample_.centres() + c);
  const UintVec holes = UintVec{} + kHole;
  for (int64_t first = 0; first < block.count(); first += kLanes) {
    Vec square[kLanes];
    FK_UNROLL for (int i = 0; i < kLanes; ++i) {
      square[i] = (Vec)holes;
      if (first + i >= block.count()) continue;
      const UintVec bits = (UintVec)(load(rows.row(first + i) + c) - centre);
      const UintVec real = bits < kHole - 1 ? bits : holes - 1;
      square[i] = (Vec)(sample_.seen(block.first + first + i, c) ? real : holes);
    }
    transpose(square);
    FK_UNROLL for (int i = 0; i < kLanes; ++i) store(strip.row(i) + first, square[i]);
  }
}

void Cells::add_to(const float* by_cell, Matrix to) const {
  for (int64_t block = 0; block < blocks; ++block)
    for (int64_t c = 0; c < p_.channels; ++c)
      for (auto [i, end] = run(block, c); i < end; ++i) to.row(slots[i])[c] += by_cell[i];
}

}  // namespace fk::FK_ISA::attention
