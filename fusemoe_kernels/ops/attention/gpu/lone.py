"""The backward pass of the channels that the forward pass did on their own.

Where products would lose too many digits, the score gradients of `every` channel are formed here.

Arguments that run along queries and those that run along keys come in as a column and a row, or
the other way round, to match `scores`.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.tiles import below, channel_cells, operand, undropped

ROUNDING = tl.constexpr(2.0**-22)  # of an average that the products gave


@triton.jit
def lone_inverse(saved: tl.tensor) -> tl.tensor:
    """1 / a channel's sum of weights for the queries at which it was alone, and otherwise 0."""
    return tl.where(saved >= 0, 0.0, -saved)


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
    every: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    INPUT: tl.constexpr,
    CP: tl.constexpr,
    PACKED: tl.constexpr,
) -> tl.tensor:
    """The sum over these channels of weight * grad * (value - the channel's average)."""
    total = tl.zeros(scores.shape, tl.float32)
    for c in tl.range(first_channel, end_channel, num_stages=1):
        saved = tl.load(stats_rows + CP + c, asked, 0.0)
        inverse = tl.where(every, tl.abs(saved), lone_inverse(saved))
        if is_lone(inverse, seed):
            seen = channel_cells(packed_rows, live, c, CP, PACKED)
            weights = below(scores, tl.load(stats_rows + 2 * CP + c, asked, 0.0), seen, INPUT)
            x = tl.load(packed_rows + c, live, 0.0).to(tl.float32)
            average = tl.load(stats_rows + c, asked, 0.0)
            apart = undropped(x, seed, cells + c, i, threshold) - average
            if seed is None:
                # Shared weights were rounded. A key that has all the weight is the average.
                shared = saved > 0
                weights = tl.where(shared, operand(weights, INPUT).to(tl.float32), weights)
                apart = tl.where(shared & (tl.abs(apart) < tl.abs(average) * ROUNDING), 0.0, apart)
            grad = tl.load(grad_rows + c, asked, 0.0).to(tl.float32) * inverse
            total += weights * grad * apart
    return total
