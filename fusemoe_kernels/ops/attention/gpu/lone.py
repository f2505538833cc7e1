"""The backward pass of the channels that the forward pass did on their own.

Arguments that run along queries and those that run along keys come in as a column and a row, or
the other way round, to match `scores`.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.tiles import below, channel_cells, undropped


@triton.jit
def lone_inverse(
    stats_rows: tl.tensor, asked: tl.tensor, c: tl.tensor, CP: tl.constexpr
) -> tl.tensor:
    """1 / channel c's sum of weights for the queries at which it was alone, and otherwise 0."""
    inverse = tl.load(stats_rows + CP + c, asked, 0.0)
    return tl.where(inverse >= 0, 0.0, -inverse)


@triton.jit
def is_lone(inverse: tl.tensor, seed: tl.tensor) -> tl.tensor:
    """Whether a channel is worth a visit. Under dropout all are, which saves the reduction."""
    return True if seed is not None else tl.max((inverse != 0).to(tl.int32)) > 0


@triton.jit
def lone_score_grads(
    scores: tl.tensor,
    i: tl.tensor,
    asked: tl.tensor,
    stats_rows: tl.tensor,
    grad_rows: tl.tensor,
    cells: tl.tensor,
    live: tl.tensor,
    packed_rows: tl.tensor,
    first_channel: tl.tensor,
    end_channel: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """The sum over these channels of weight * grad * (value - the channel's average)."""
    total = tl.zeros(scores.shape, tl.float32)
    for c in tl.range(first_channel, end_channel, num_stages=1):
        inverse = lone_inverse(stats_rows, asked, c, CP)
        if is_lone(inverse, seed):
            seen = channel_cells(packed_rows, live, c, CP, PACKED)
            weights = below(scores, tl.load(stats_rows + 2 * CP + c, asked, 0.0), seen)
            x = tl.load(packed_rows + c, live, 0.0).to(tl.float32)
            kept = undropped(x, seed, cells + c, i, threshold)
            grad = tl.load(grad_rows + c, asked, 0.0).to(tl.float32) * inverse
            total += weights * grad * (kept - tl.load(stats_rows + c, asked, 0.0))
    return total
