"""Our layers' own parameters, run through the formulations of baselines.py."""

import copy

import torch
from torch import nn

import fusemoe_kernels as fk
from benchmarks import baselines
from fusemoe_kernels.nn.model.tokens import pool_tokens, presence, stack_tokens


class PlainAttention(nn.Module):
    def __init__(self, layer, attend):
        super().__init__()
        self.layer, self.attend = layer, attend

    def forward(self, values, times, mask):
        layer = self.layer
        grid = torch.linspace(0, 1, layer.num_queries, device=times.device)[None]
        query, key = layer.query_proj(self._embed(grid)), self._embed(times) @ layer.key_weight.T
        query, key = (x.unflatten(2, (layer.num_heads, -1)).transpose(1, 2) for x in (query, key))
        output = layer.output_proj(self.attend(query, key, values, mask).flatten(2))
        if layer.count_proj is None:
            return output
        count = mask.sum(1, keepdim=True)
        return output + layer.count_proj(torch.cat([count > 0, count.log1p()], 2).to(output.dtype))

    def _embed(self, times):
        angles = times[..., None] * self.layer.frequencies + self.layer.phases
        return torch.cat([angles[..., :1], angles[..., 1:].sin()], -1).to(self.layer.phases.dtype)


class PlainMoE(nn.Module):
    """An MoE on x [T, width], or a MultimodalMoE on stacked x [M, ..., width]."""

    def __init__(self, layer, choose, experts):
        super().__init__()
        self.layer, self.choose, self.formulation = layer, choose, experts
        self.capacity = None

    def forward(self, x):
        layer, pool = self.layer, self.layer.experts
        centroids = layer.gate.centroids.view(-1, layer.num_experts, layer.width)
        routers = zip(x.reshape(len(centroids), -1, layer.width), centroids, strict=True)
        chosen = [self.choose(tokens, own, layer.top_k) for tokens, own in routers]
        aux_loss = layer.balance_coef * sum(self._cv2(*choices) for choices in chosen)
        weights, indices = (torch.cat(parts) for parts in zip(*chosen, strict=True))
        routed = x.reshape(-1, layer.width), weights, indices
        if self.formulation == "published":
            y = baselines.experts_as_published(*routed, pool.w1, pool.b1, pool.w2, pool.b2)
        elif self.formulation == "grouped":
            y = baselines.experts_grouped(*routed, pool.w1, pool.w2)
            y = y + 0 * (pool.b1.sum() + pool.b2.sum())  # every parameter needs a gradient
        else:
            # The first call finds, for free, the smallest capacity that drops nothing.
            self.capacity = self.capacity or indices.flatten().bincount().max().item()
            y = baselines.experts_padded(*routed, pool.w1, pool.b1, pool.w2, pool.b2, self.capacity)
        return y.view(x.shape), aux_loss

    def _cv2(self, weights, indices):
        both = torch.stack([weights.flatten(), torch.ones_like(weights).flatten()], 1)
        sums = both.new_zeros(self.layer.num_experts, 2).index_add(0, indices.flatten(), both)
        return (sums.var(0) / (sums.mean(0).square() + 1e-10)).sum()


def formulations(dtype, device):
    """name: (attention, gate, experts)."""
    fast = baselines.attention_two_matmuls, baselines.gate_matmul
    named = {
        "published": (baselines.attention_as_published, baselines.gate_as_published, "published"),
        "looped": (*fast, "published"),
        "padded": (*fast, "padded"),
    }
    if device == "cuda" and dtype == torch.bfloat16:
        named["grouped"] = (*fast, "grouped")
    return named


class PlainModel(fk.nn.FuseMoE):
    def encode(self, inputs, *, routing=None):
        encodings = [encoder(*inputs[name]) for name, encoder in self.encoders.items()]
        masks = [inputs[name][-1] for name in self.encoders]
        x = stack_tokens(encodings, self.num_queries)
        x, aux_loss = self.missing.fill_tokens(x, presence(masks))
        for block in self.blocks:
            x = x + block.mixer(block.mixer_norm(x))
            y, loss = block.moe(block.moe_norm(x))
            x, aux_loss = x + y, aux_loss + loss
        return pool_tokens(x, self.pooling), aux_loss


def plain_model(model, attend, choose, experts):
    """A copy of a FuseMoE with no fused operation left in it."""
    model = copy.deepcopy(model)
    model.__class__ = PlainModel
    for name, encoder in model.encoders.items():
        if isinstance(encoder, fk.nn.MultiTimeAttention):
            model.encoders[name] = PlainAttention(encoder, attend)
    for block in model.blocks:
        block.moe = PlainMoE(block.moe, choose, experts)
    return model
