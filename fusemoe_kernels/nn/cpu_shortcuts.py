"""The two places where a CPU runs several of a layer's submodules as one kernel.

Each function returns None if its kernel does not apply. The layer then calls its submodules, as it
does on every other device, so a change to either layer's arithmetic must be made in the kernel too,
or make the function return None. Each kernel saves up to a fifth of a small model's training step,
depending on the processor.
"""

from torch import Tensor, nn

from fusemoe_kernels.nn.dropout import Dropout
from fusemoe_kernels.nn.model.mixers import LinearMixer
from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.ops.attention.encoder import Weights, encode_series
from fusemoe_kernels.ops.attention.operators import ATTENTION
from fusemoe_kernels.ops.mixer.functions import mix_tokens
from fusemoe_kernels.runtime.backend import choose_backend
from fusemoe_kernels.runtime.plain import members


def time_attention(
    layer: nn.Module, values: Tensor, times: Tensor, mask: Tensor | None, dropout_p: float
) -> Tensor | None:
    """A whole `MultiTimeAttention` at its default queries, from checked inputs and unit times."""
    if not values.is_cpu or times.requires_grad:
        return None
    heads, queries, features = members(layer, "num_heads", "num_queries", "embed_time")
    # The kernel applies the keys' projection to the few queries instead. That saves each key a
    # product, but makes each of its scores `heads` times as long.
    if (heads - 1) * queries > 6 * features:
        return None
    # It also numbers the heads as further queries, so a seed would drop other weights than it does
    # on the other backends.
    if heads > 1 and dropout_p > 0:
        return None
    query, output, count = members(layer, "query_proj", "output_proj", "count_proj")
    if not (is_stock(query, nn.Linear) and is_stock(output, nn.Linear)):
        return None
    count_weight = None
    if count is not None:
        if not is_stock(count, nn.Linear):
            return None
        count_weight, count_bias = members(count, "weight", "bias")
        if count_bias is not None:
            return None
    frequencies, phases, key_weight = members(layer, "frequencies", "phases", "key_weight")
    query_weight, query_bias = members(query, "weight", "bias")
    output_weight, output_bias = members(output, "weight", "bias")
    weights = Weights(
        frequencies,
        phases,
        query_weight,
        query_bias,
        key_weight,
        output_weight,
        output_bias,
        count_weight,
    )
    if choose_backend(ATTENTION, values, *weights) != "native":
        return None
    return encode_series(values, times, mask, weights, queries, heads, dropout_p)


def mixer_step(
    x: Tensor, before: nn.LayerNorm, mixer: nn.Module, dropout: Dropout, after: nn.LayerNorm
) -> tuple[Tensor, Tensor] | None:
    """`mixed = x + dropout(mixer(before(x)))` and `after(mixed)`, for tokens [M, Lq, B, width]."""
    if not (
        x.is_cpu
        and is_stock(before, nn.LayerNorm)
        and is_stock(mixer, LinearMixer)
        and is_stock(dropout, Dropout)
        and is_stock(after, nn.LayerNorm)
        and before.eps == after.eps
    ):
        return None
    before_scale, before_shift = members(before, "weight", "bias")
    after_scale, after_shift = members(after, "weight", "bias")
    if before_shift is None or after_shift is None:
        return None
    (weight,), dropout_p = members(mixer, "weight"), dropout.p if dropout.training else 0.0
    norms = before_scale, before_shift, after_scale, after_shift
    return mix_tokens(x, weight, *norms, eps=before.eps, dropout_p=dropout_p)
