"""Experts that compute nearly the same function."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.monitor.recording import observing
from fusemoe_kernels.monitor.table import Table
from fusemoe_kernels.nn.modes import evaluating
from fusemoe_kernels.nn.moe.observation import Observation
from fusemoe_kernels.runtime.autograd import no_autocast, sum_dtype
from fusemoe_kernels.runtime.checks import check_int, check_number, to_python


def expert_similarity(
    model: nn.Module, *inputs: Any, threshold: float = 0.9, max_tokens: int = 256
) -> Table:
    """Tabulate how alike the experts of each pool are, and flag those that are too alike.

    This runs `model(*inputs)` once in eval mode, and gives every expert of a pool the same tokens.
    Two experts' similarity is the correlation of their outputs: near 0 for unrelated experts, and
    1 for copies, in whatever order their hidden units lie. It sees the same layers as `record`. A
    layer that is called twice is judged on its first call. With sharded experts, all ranks must
    call it together, and each judges by its own tokens.

    Args:
        model: Any module that holds MoE layers.
        *inputs: A batch, as the model takes it.
        threshold: The similarity above which two experts are too alike.
        max_tokens: The most tokens to give each expert, taken evenly from the unmasked ones.

    Returns:
        A row for each "layer", "pool" and "expert", with its similarity to every expert of that
            pool. "nearest" is the most similar other expert, and "alike" says whether the two pass
            the threshold: `table.where(alike=True)` lists those. A pool with one expert, or with
            fewer than two tokens, has no rows.
    """
    threshold, max_tokens = to_python(threshold), to_python(max_tokens)
    check_number("threshold", threshold, -1, 1)
    check_int("max_tokens", max_tokens, 2)
    rows: dict[str, list[dict[str, Any]]] = {}

    def observe(layer: str, seen: Observation) -> None:
        if layer in rows:
            return
        rows[layer] = []  # first, since running an expert may report this layer again
        size = seen.num_experts // seen.pools
        for g, (pool, tokens) in enumerate(_tokens_by_pool(seen, max_tokens).items()):
            outputs = [seen.run_expert(g * size + e, tokens) for e in range(size)]
            if size > 1 and len(tokens) > 1:
                judged = _judge(_correlations(torch.stack(outputs)), threshold)
                rows[layer] += [{"layer": layer, "pool": pool} | row for row in judged]

    with observing(model, observe), evaluating(model):
        model(*inputs)
    if not rows:
        raise ValueError(f"model must call an MoE layer, but this {type(model).__name__} did not")
    listed = [row for own in rows.values() for row in own]
    return Table("The correlation of the experts' outputs", listed, signed=True)


def _tokens_by_pool(seen: Observation, most: int) -> dict[str, Tensor]:
    """Unmasked tokens, by the modality that owns the pool, or under "" for a pool of all."""
    sizes = {name: math.prod(shape) for name, shape in seen.shapes.items()}
    sizes = sizes if seen.pools > 1 else {"": len(seen.tokens)}
    real, start, by_pool = (seen.asked >= 0).any(-1), 0, {}
    for pool, size in sizes.items():
        places = start + real[start : start + size].nonzero()[:, 0]
        count = min(most, len(places))
        even = torch.arange(count, device=places.device) * len(places) // max(count, 1)
        by_pool[pool] = seen.tokens[places[even]]
        start += size
    return by_pool


def _correlations(outputs: Tensor) -> Tensor:
    """[E, tokens, ...] -> [E, E]. An offset, such as a bias, makes no two experts alike."""
    outputs = outputs.to(sum_dtype(outputs))
    outputs = outputs - outputs[:, :1]  # a constant output becomes exactly 0, and like no other
    directions = F.normalize((outputs - outputs.mean(1, keepdim=True)).flatten(1))
    with no_autocast(outputs.device):
        return (directions @ directions.T).clamp(-1, 1)


def _judge(correlations: Tensor, threshold: float) -> list[dict[str, Any]]:
    highest, nearest = correlations.clone().fill_diagonal_(-torch.inf).max(1)
    columns = zip(nearest.tolist(), highest.tolist(), correlations.tolist(), strict=True)
    return [
        {"expert": expert, "nearest": other, "alike": value > threshold, "experts": values}
        for expert, (other, value, values) in enumerate(columns)
    ]
