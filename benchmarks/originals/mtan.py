"""mTAN's attention, with a softmax stored for every channel."""

import math

import torch
from torch import nn


class PerChannelAttention(nn.Module):
    """What the mTAN and FuseMoE classes have in common."""

    def __init__(self, input_dim, nhidden=16, embed_time=16, num_heads=1):
        super().__init__()
        self.embed_time, self.embed_time_k = embed_time, embed_time // num_heads
        self.h, self.dim, self.nhidden = num_heads, input_dim, nhidden
        sizes = [
            (embed_time, embed_time),
            (embed_time, embed_time),
            (num_heads * input_dim, nhidden),
        ]
        self.linears = nn.ModuleList(nn.Linear(*size) for size in sizes)

    def channel_weights(self, query, key, mask, masked_score):
        """[B, H, Lq, Lk, C]. The masked score is finite, so an empty channel is averaged."""
        heads = (self.h, self.embed_time_k)
        query = self.linears[0](query).unflatten(2, heads).transpose(1, 2)
        key = self.linears[1](key).unflatten(2, heads).transpose(1, 2)
        scores = query @ key.mT / math.sqrt(self.embed_time_k)
        scores = scores[..., None].repeat_interleave(self.dim, -1)
        if mask is not None:
            scores = scores.masked_fill(mask[:, None, None] == 0, masked_score)
        return torch.softmax(scores, -2)

    def mix(self, weights, value):
        averages = (weights * value[:, None, None]).sum(-2)
        return self.linears[2](averages.transpose(1, 2).flatten(2))


class multiTimeAttention(PerChannelAttention):
    def forward(self, query, key, value, mask=None, dropout=None):
        weights = self.channel_weights(query, key, mask, -1e9)  # overflows float16
        return self.mix(weights if dropout is None else dropout(weights), value)
