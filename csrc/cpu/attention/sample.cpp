#include "cpu/attention/sample.h"

#include "cpu/attention/mask.h"

namespace fk::FK_ISA::attention {

void Sample::move_to(int64_t sample) {
  if (sample == index) return;
  index = sample;
  find_live_keys();
  for (Window& window : windows_) window.count = 0;
  has_centres_ = false;
  form = fastest_form();
}

Form Sample::fastest_form() const {
  constexpr int64_t kFewestDenseChannels = kLanes / 2;  // the dense form has a channel in each lane
  if (p_.dropout.active || live.count == 0) return Form::kCells;
  if (observed == live.count * p_.channels && p_.channels >= kFewestDenseChannels)
    return Form::kDense;
  if (!p_.has_channel_mask() || has_means()) return Form::kCells;
  // The constants are nanoseconds, fitted to forward and backward passes on random shapes.
  const double tiles = p_.heads * p_.tiles, rows = std::min(p_.queries, p_.tile_width);
  const double vectors = double(live.count) * padded(p_.channels) / kLanes;  // of all values
  const double by_cells =
      20 * vectors + tiles * (14 * p_.channels + observed * (2.3 + 1.9 * p_.tile_width / kLanes));
  const double by_products = vectors * tiles * (13 + 0.5 * rows + 0.7 * p_.tile_width);
  return by_products < by_cells ? Form::kProducts : Form::kCells;
}

void Sample::find_live_keys() {
  const int64_t keys = p_.keys, width = p_.mask ? p_.mask.size[2] : 0, words = words_;
  const uint8_t* const mask = p_.mask.as<uint8_t>() + index * keys * width;
  int32_t* const found = live_keys_.reserve(keys);
  uint64_t* const bits = bits_.reserve(keys * bits_stride_ + words);
  uint64_t* const ever = ever_.reserve(words);
  int64_t count = 0, total = 0;
  if (width > 1) {
    std::fill_n(ever, words, 0);
    for (int64_t key = 0; key < keys; ++key) {
      int64_t seen = 0;
      for (int64_t w = 0; w < words; ++w) {
        const uint64_t word = mask_bits(mask + key * width + 64 * w, width - 64 * w);
        bits[count * words + w] = word;
        ever[w] |= word;
        seen += __builtin_popcountll(word);
      }
      found[count] = key;
      count += seen > 0;
      total += seen;
    }
  } else {
    for (int64_t key = 0; key < keys; ++key) {
      found[count] = key;
      count += width == 0 || mask[key];
    }
    total = count * p_.channels;
    for (int64_t w = 0; w < words; ++w) {
      bits[w] = ~uint64_t{0} >> std::max<int64_t>(0, 64 * (w + 1) - p_.channels);
      ever[w] = count > 0 ? bits[w] : 0;
    }
  }
  live = {count, found};
  observed = total;
  empty_channels = p_.channels;
  for (int64_t w = 0; w < words; ++w) empty_channels -= __builtin_popcountll(ever[w]);
}

int64_t Sample::cells_before(int64_t slot) const {
  if (!p_.has_channel_mask()) return slot * p_.channels;
  int64_t cells = 0;
  for (int64_t w = 0; w < slot * words_; ++w) cells += __builtin_popcountll(bits_[w]);
  return cells;
}

Matrix Sample::values(int64_t first, int64_t count, int64_t member, Team readers) {
  Window& held = windows_[member];
  if (first < held.first || first + count > held.first + held.count) {
    held.rows = read_rows(p_.values_of(index), {count, live.indices + first}, held.memory, readers);
    held.first = first;
    held.count = count;
  }
  return held.rows.from_row(first - held.first);
}

// In each lane, the number from `low` to `high` that is nearest to 0, or 0 if there is none.
static FK_INLINE Vec nearest_to_zero(Vec low, Vec high) {
  return low > high ? Vec{} : low > 0.f ? low : min(high, Vec{});
}

const float* Sample::centres() {
  if (!has_centres_) find_centres();
  return centres_.data();
}

void Sample::find_centres() {
  has_centres_ = true;
  const int64_t width = padded(p_.channels);
  float *const lowest = lowest_.reserve(width), *const highest = centres_.reserve(width);
  std::fill_n(lowest, width, kInfinity);
  std::fill_n(highest, width, -kInfinity);
  // Dropout would drop a value's distance from the centre, and not the value.
  bool settled = p_.dropout.active;
  for (int64_t first = 0; first < live.count && !settled; first += kSumBlock) {
    const int64_t count = std::min(kSumBlock, live.count - first);
    const Matrix rows = values(first, count);
    settled = true;  // once every channel has both signs, all centres are 0
    for (int64_t c = 0; c < width; c += kLanes) {
      Vec low = load(lowest + c), high = load(highest + c);
      for (int64_t i = 0; i < count; ++i) {
        const Vec found = load(rows.row(i) + c), x = abs(found) < kInfinity ? found : Vec{};
        const IntVec observes = seen(first + i, c);
        low = observes ? min(x, low) : low;
        high = observes ? max(x, high) : high;
      }
      store(lowest + c, low);
      store(highest + c, high);
      settled &= !any(((low > 0.f) | (high < 0.f)) & ever_seen(c));
    }
  }
  for (int64_t c = 0; c < width; c += kLanes)
    store(highest + c, nearest_to_zero(load(lowest + c), load(highest + c)));
}

}  // namespace fk::FK_ISA::attention
