"""FuseMoE's attention and its two mixtures, which loop over per-expert Linear layers."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.originals.mtan import PerChannelAttention


class multiTimeAttention(PerChannelAttention):
    def forward(self, query, key, value, mask=None, dropout=0.1):
        if mask is not None and mask.ndim == 2:
            mask = mask[..., None]
        weights = self.channel_weights(query, key, mask, -1e4)
        return self.mix(F.dropout(weights, dropout or 0.0, self.training), value)


class GELUActivation(nn.Module):
    def forward(self, x):
        return F.gelu(x)


class NewGELUActivation(nn.Module):
    def forward(self, x):
        return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


class FastGELUActivation(NewGELUActivation):
    pass


class QuickGELUActivation(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class ClippedGELUActivation(nn.Module):
    def __init__(self, min=-10, max=10):
        super().__init__()
        self.min, self.max = min, max

    def forward(self, x):
        return F.gelu(x).clamp(self.min, self.max)


class SiLUActivation(nn.SiLU):
    pass


class MishActivation(nn.Mish):
    pass


class LinearActivation(nn.Identity):
    pass


ACTIVATIONS = {
    "gelu": GELUActivation,
    "gelu_python": GELUActivation,
    "gelu_new": NewGELUActivation,
    "gelu_fast": FastGELUActivation,
    "gelu_10": ClippedGELUActivation,
    "quick_gelu": QuickGELUActivation,
    "relu": nn.ReLU,
    "silu": SiLUActivation,
    "swish": SiLUActivation,
    "mish": MishActivation,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "linear": LinearActivation,
}


class MoEConfig(SimpleNamespace):
    def __init__(
        self, num_experts, moe_input_size, moe_hidden_size, moe_output_size, router_type, **options
    ):
        super().__init__(
            num_experts=num_experts,
            moe_input_size=moe_input_size,
            moe_hidden_size=moe_hidden_size,
            moe_output_size=moe_output_size,
            router_type=router_type,
            gating="softmax",
            num_modalities=1,
            top_k=4,
            disjoint_top_k=2,
            noisy_gating=True,
            dropout=0.1,
            hidden_act="gelu",
        )
        vars(self).update(options)


class MLP(nn.Module):
    def __init__(self, config, width):
        super().__init__()
        self.fc1 = nn.Linear(width, config.moe_hidden_size)
        self.fc2 = nn.Linear(config.moe_hidden_size, config.moe_output_size)
        self.dropout = nn.Dropout(config.dropout)
        self.activation = ACTIVATIONS[config.hidden_act]()
        self.log_softmax = nn.LogSoftmax(1)

    def forward(self, x):
        return self.log_softmax(self.fc2(self.dropout(self.activation(self.fc1(x)))))


class _Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.noisy_gating, self.gating = config.noisy_gating, config.gating
        self.num_experts, self.k = config.num_experts, config.top_k
        self.input_size, self.output_size = config.moe_input_size, config.moe_output_size
        self.hidden_size = config.moe_hidden_size
        self.router_type, self.num_modalities = config.router_type, config.num_modalities
        self.softplus = nn.Softplus()
        self.register_buffer("mean", torch.tensor([0.0]))
        self.register_buffer("std", torch.tensor([1.0]))

    def clean_logits(self, x, w_gate, gating):
        if gating == "softmax":
            return x @ w_gate
        distances = torch.cdist(x, w_gate.T)
        return -distances if gating == "laplace" else -distances.square()

    def variation(self, v):
        return v.float().var() / (v.float().mean().square() + 1e-10)

    def route(self, x, w_gate, w_noise, gating, k, train):
        """Dense gates [B, E] and the balance loss. The noise ignores `.eval()`."""
        experts = w_gate.shape[1]
        if not (train and self.noisy_gating) or experts == 1:
            raise RuntimeError("the research code fails without noise, and with one expert")
        clean = self.clean_logits(x, w_gate.to(x.device), gating)
        scale = self.softplus(x @ w_noise.to(x.device)) + 0.01
        noisy = clean + torch.randn_like(clean) * scale
        top, chosen = noisy.topk(min(k + 1, experts))
        weights = top[:, :k].softmax(1)
        gates = torch.zeros_like(noisy, dtype=weights.dtype).scatter(1, chosen[:, :k], weights)
        if k < experts:
            to_beat = torch.where(noisy > top[:, k:], top[:, k:], top[:, k - 1 : k])
            normal = torch.distributions.Normal(self.mean, self.std)
            load = normal.cdf((clean - to_beat) / scale).sum(0)
        else:
            load = (gates > 0).sum(0)
        return gates, self.variation(gates.sum(0)) + self.variation(load)

    def weighted_sum(self, x, gates, experts):
        """Calls every expert on its rows, the idle ones too."""
        owners, tokens = gates.T.nonzero().unbind(1)
        groups = x[tokens].split((gates > 0).sum(0).tolist())
        rows = torch.cat([expert(group) for expert, group in zip(experts, groups, strict=True)])
        total = torch.zeros(len(x), self.output_size, device=x.device)
        return total.index_add(0, tokens, (rows * gates[tokens, owners, None]).float())


def _pool(config, width, count):
    return nn.ModuleList(MLP(config, width) for _ in range(count))


class MoE(_Mixture):
    def __init__(self, config):
        super().__init__(config)
        self.disjoint_k = config.disjoint_top_k
        routers = 1 if self.router_type == "joint" else self.num_modalities
        width, count = self.input_size // routers, self.num_experts
        if self.router_type == "disjoint":
            count //= routers
            self.experts = nn.ModuleList(_pool(config, width, count) for _ in range(routers))
        else:
            self.experts = _pool(config, width, count)
        for name in ("w_gate", "w_noise"):
            # In a Python list, they are neither trained nor saved.
            zeros = [nn.Parameter(torch.zeros(width, count)) for _ in range(routers)]
            setattr(self, name, zeros[0] if self.router_type == "joint" else zeros)

    def forward(self, x, train=True, loss_coef=1e-2, modalities=None):
        if self.router_type == "joint":
            x = torch.cat(x, 1) if isinstance(x, list) else x
            routers = [(x, self.w_gate, self.w_noise)]
        else:
            routers = zip(x, self.w_gate, self.w_noise, strict=True)
        disjoint = self.router_type == "disjoint"
        k = self.disjoint_k if disjoint else self.k
        y = aux = 0
        for m, (rows, w_gate, w_noise) in enumerate(routers):
            gates, loss = self.route(rows, w_gate, w_noise, self.gating, k, train)
            pool = self.experts[m] if disjoint else self.experts
            mixture = self.weighted_sum(rows, gates, [lambda r, e=e: e(r).exp() for e in pool])
            # What has underflowed jumps to log(2^-52) = -36.
            y = y + (mixture + (mixture == 0) * 2.0**-52).log()
            aux = aux + loss
        return y, loss_coef * aux


class HierarchicalMoE(_Mixture):
    def __init__(self, config):
        super().__init__(config)
        groups, count = self.num_experts
        self.experts = nn.ModuleList(_pool(config, self.input_size, count) for _ in range(groups))

    def route_at(self, level, x, train):
        """With a router that is made anew on each call."""
        w_gate, w_noise = torch.zeros(2, self.input_size, self.num_experts[level])
        return self.route(x, w_gate, w_noise, self.gating[level], self.k[level], train)

    def forward(self, x, train=True, loss_coef=1e-2, modalities=None):
        x = torch.cat(x, 1) if isinstance(x, list) else x
        gates, outer_loss = self.route_at(0, x, train)
        inner_losses = []

        def group(rows, pool):
            inner_gates, loss = self.route_at(1, rows, train)
            inner_losses.append(loss)
            return self.weighted_sum(rows, inner_gates, pool)

        y = self.weighted_sum(x, gates, [lambda r, p=p: group(r, p) for p in self.experts])
        return y, loss_coef * (outer_loss + torch.stack(inner_losses).mean())
