"""The attention's Triton kernels. There are two algorithms, and launchers.py joins them.

tensor_forward, tensor_backward   one set of weights for all channels, on tensor cores
cell_forward, cell_backward       the observed cells one by one, with a peak for each channel

A cell is one key in one channel. A key is live if some channel observes it, and a channel is empty
if no key does. A peak is the highest score of a softmax. A channel is faint if its weights all but
vanish under the peak that the channels share. A chunk is 64 keys and a word 64 channels, whose
cells are the bits of one integer; to walk them is to visit the set bits in turn.

B, H, Lq, Lk, C and D count samples, heads, queries, keys, channels and head dimensions. A tile
holds BQ queries, BK keys, BC channels and BD head dimensions.
"""
