"""The attention's Triton kernels. There are two algorithms, and launchers.py joins them.

pack                              turns the mask into bits, and the values into bfloat16 tiles
tensor_forward, tensor_backward   one set of weights for all channels, on tensor cores
cell_forward, cell_backward       the observed cells one by one, with a maximum for each channel
key_splits                        shares out the keys of a forward pass that has few programs
parts                             adds up the gradients that several programs wrote
means                             channels with no observation, under empty="mean"
embedding                         the time features of MultiTimeAttention

Sizes. B, H, Lq, Lk, C and D count samples, heads, queries, keys, channels and head dimensions. A
tile is the block of a matrix that one program holds: BQ queries, BK keys, BC channels or BD head
dimensions. b, h, i, j, c and d index those six axes, and `head` is b * H + h. CP, which the code
calls `width`, is C rounded up to a multiple of 16.

Words.
cell         one key in one channel. The mask says which cells are observed.
live         a key that some channel observes. The others are padding, and may hold NaN.
empty        a channel that no key observes.
row maximum  a query's highest score over the live keys. A weight is exp(score - row maximum).
numerator    a channel's sum of weight * value, over its observed cells.
denominator  its sum of weights. The output is their ratio, the channel's average.
underflow    a channel whose scores lie so far below the row maximum that its denominator vanishes.
chunk, word  64 keys, and 64 channels: as many cells as one integer has bits.
pieces       the bfloat16 tiles that add up to a float16 or float32 one (runtime/triton_products).
split        one program's share of a head's queries or keys.
part         the term of a gradient that one split and one tile of channels contribute.

Index arrays. They lie in the buffers of ../layout.py, and buffers.py finds them there.
biases           [key] -> 0 if it is live, or -inf
ends             [chunk] -> 1 + its last live key. The largest is the sample's `length`.
channel_bits     [chunk, channel] -> a bit for each key that observes the channel
key_bits         [word, key] -> a bit for each channel that the key observes
underflow_flags  [group of 64 queries, channel] -> whether the cell kernels must redo it
"""
