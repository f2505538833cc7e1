#include "cpu/attention/sample.h"

#include "cpu/attention/mask.h"

namespace fk::FK_ISA::attention {

void Sample::load(int64_t sample) {
  if (sample == index) return;
  index = sample;
  constexpr int64_t kFewestDenseChannels = kLanes / 2;  // the dense form has a channel in each lane
  find_live_keys();
  has_cells_ = false;
  dense = live.count > 0 && observed == live.count * p_.channels && !p_.dropout.active &&
          p_.channels >= kFewestDenseChannels;
  if (dense) values = read_rows(p_.values_of(sample), live, values_);
}

void Sample::list_cells() {
  if (has_cells_) return;
  has_cells_ = true;
  const Slice value = p_.values_of(index);
  with_float_type(value.dtype, [&](auto type) { sort_cells<decltype(type)>(value); });
}

void Sample::find_live_keys() {
  const int64_t keys = p_.keys, width = p_.mask ? p_.mask.size[2] : 0, words = words_;
  const uint8_t* const mask = p_.mask.as<uint8_t>() + index * keys * width;
  int32_t* const found = live_keys_.reserve(keys);
  uint64_t* const bits = bits_.reserve(width > 1 ? keys * words : 0);
  int64_t count = 0, total = 0;
  for (int64_t key = 0; key < keys; ++key) {
    int64_t seen = width == 0 || (width == 1 && mask[key]) ? p_.channels : 0;
    for (int64_t w = 0; width > 1 && w < words; ++w) {
      bits[count * words + w] = mask_bits(mask + key * width + 64 * w, width - 64 * w);
      seen += __builtin_popcountll(bits[count * words + w]);
    }
    found[count] = key;
    count += seen > 0;
    total += seen;
  }
  live = {count, found};
  observed = total;
}

// Calls body(slot, channel) for each observed cell, key by key.
template <class Body>
FK_INLINE void Sample::for_each_observed(Body&& body) const {
  const int64_t count = live.count, words = words_, width = p_.channels;
  const bool by_channel = p_.has_channel_mask();
  for (int64_t slot = 0; slot < count; ++slot) {
    if (!by_channel)
      for (int64_t c = 0; c < width; ++c) body(slot, c);
    else
      for (int64_t w = 0; w < words; ++w)
        for (uint64_t bits = bits_[slot * words + w]; bits; bits &= bits - 1)
          body(slot, 64 * w + __builtin_ctzll(bits));
  }
}

// A counting sort of the observed cells by channel.
template <class T>
void Sample::sort_cells(const Slice& value) {
  Channel* const all = channels.reserve(p_.channels);
  std::fill_n(all, p_.channels, Channel{});
  prefetch_rows(value, live);
  for_each_observed([all](int64_t, int64_t c) { ++all[c].end; });

  // Without dropout, one cell is enough to hold a mean.
  const int64_t for_mean = !p_.mean            ? 0
                           : p_.dropout.active ? p_.keys
                                               : std::min<int64_t>(p_.keys, 1);
  cell_count = 0;
  for (int64_t c = 0; c < p_.channels; ++c) {
    const int64_t count = all[c].end;
    all[c] = {cell_count, cell_count, 0, count == 0};
    cell_count += count ? count : for_mean;
  }

  Cell* const list = cells.reserve(cell_count);
  const T* const data = static_cast<T*>(value.data);
  for_each_observed([all, list, data, value, keys = live.indices](int64_t slot, int64_t c) {
    const T found = data[keys[slot] * value.row_stride + c * value.column_stride];
    list[all[c].end++] = {int32_t(slot), to_float(found)};
  });
  if (!p_.dropout.active) std::for_each(all, all + p_.channels, [&](Channel& c) { centre(c); });
  if (for_mean) list_unobserved<T>(value);
}

template <class T>
void Sample::list_unobserved(const Slice& value) {
  int32_t* const list = unobserved_.reserve(p_.channels);
  int64_t count = 0;
  for (int64_t c = 0; c < p_.channels; ++c)
    if (channels[c].unobserved) list[count++] = c;

  double* const sums = sums_.reserve(count);
  std::fill_n(sums, count, 0.);
  for (int64_t key = 0; count > 0 && key < p_.keys; ++key) {
    const T* const row = static_cast<T*>(value.data) + key * value.row_stride;
    for (int64_t i = 0; i < count; ++i) {
      const float found = to_float(row[list[i] * value.column_stride]);
      if (p_.dropout.active)
        cells[channels[list[i]].end++] = {0, found};
      else
        sums[i] += found;
    }
  }
  for (int64_t i = 0; !p_.dropout.active && i < count; ++i)
    cells[channels[list[i]].end++] = {0, float(sums[i] / p_.keys)};
}

// Values of one sign are measured from the one nearest to 0. That makes none of them larger, and
// keeps the digits of the gradients, which depend on their differences alone.
void Sample::centre(Channel& channel) {
  float lowest = kInfinity, highest = -kInfinity;
  for (int64_t i = channel.first; i < channel.end; ++i) {
    lowest = std::min(lowest, cells[i].value);
    highest = std::max(highest, cells[i].value);
    if (lowest <= 0 && highest >= 0) return;
  }
  const float nearest = lowest > 0 ? lowest : highest;
  if (std::abs(nearest) == kInfinity) return;
  channel.centre = nearest;
  for (int64_t i = channel.first; i < channel.end; ++i) cells[i].value -= nearest;
}

Matrix Sample::spread_cell_grads(const float* cell_grads, Scratch<float>& scratch) const {
  const int64_t width = padded(p_.channels);
  const Matrix grads{scratch.reserve(p_.keys * width), width};
  // Each row starts as the share of the cells that hold a mean.
  std::fill_n(grads.data, std::min<int64_t>(p_.keys, 1) * width, 0.f);
  const auto holds_mean = [&](const Channel& c) { return c.unobserved && !p_.dropout.active; };
  for (int64_t c = 0; c < p_.channels; ++c)
    if (holds_mean(channels[c]) && channels[c].first < channels[c].end)
      grads.data[c] = cell_grads[channels[c].first] / p_.keys;
  for (int64_t key = 1; key < p_.keys; ++key) convert(grads.data, grads.row(key), width);

  for (int64_t c = 0; c < p_.channels; ++c)
    for (int64_t i = channels[c].first; !holds_mean(channels[c]) && i < channels[c].end; ++i)
      grads.row(key_of(channels[c], i))[c] = cell_grads[i];
  return grads;
}

}  // namespace fk::FK_ISA::attention
