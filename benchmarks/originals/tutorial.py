"""The FuseMoE tutorial's classes, with a Python loop over modalities, choices and experts."""

import torch
from torch import nn


class LaplaceGating(nn.Module):
    def __init__(self, hidden_dim, num_experts, temperature=1.0, use_l2=False):
        super().__init__()
        self.temperature, self.use_l2 = temperature, use_l2
        self.expert_embeddings = nn.Parameter(torch.empty(num_experts, hidden_dim))
        nn.init.xavier_uniform_(self.expert_embeddings)

    def forward(self, x):
        differences = x[:, None] - self.expert_embeddings
        distances = (differences.square() if self.use_l2 else differences.abs()).sum(-1)
        return (-distances / self.temperature).softmax(-1)


class SeparatedRouterMoELayer(nn.Module):
    def __init__(self, hidden_dim, num_experts, expert_capacity_factor=1.0, top_k=2):
        super().__init__()
        self.hidden_dim, self.num_experts, self.top_k = hidden_dim, num_experts, top_k
        self.expert_capacity_factor = expert_capacity_factor
        wide = 4 * hidden_dim
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(hidden_dim, wide), nn.GELU(), nn.Linear(wide, hidden_dim))
            for _ in range(num_experts)
        )
        self.modal_routers = nn.ModuleDict()

    def add_modal_router(self, name):
        self.modal_routers[name] = LaplaceGating(self.hidden_dim, self.num_experts)

    def forward(self, modal_encoded_dict):
        outputs = []
        for name, x in modal_encoded_dict.items():
            if name not in self.modal_routers:
                self.add_modal_router(name)  # which no optimiser sees
            tokens = x.flatten(0, 1)
            top, chosen = self.modal_routers[name](tokens).topk(self.top_k)
            weights = top.softmax(-1)
            mixed = torch.zeros_like(tokens)
            for j in range(self.top_k):
                for e, expert in enumerate(self.experts):
                    own = chosen[:, j] == e
                    if own.any():
                        mixed[own] += weights[own, j, None] * expert(tokens[own])
            outputs.append(mixed.view_as(x))
        return torch.stack(outputs).mean(0)


def load_balancing_loss(modal_encoded_dict, modal_routers, num_experts):
    usage = [modal_routers[name](x.flatten(0, 1)).mean(0) for name, x in modal_encoded_dict.items()]
    return 0.01 * sum(u.square().sum() for u in usage) / len(usage)


class IrregularTimeEncoder(nn.Module):
    def __init__(self, input_dim, hidden_dim, output_dim, num_embeddings=8):
        super().__init__()
        self.time_embeddings = nn.ModuleList(
            nn.Linear(1, hidden_dim) for _ in range(num_embeddings)
        )
        self.value_proj = nn.Linear(input_dim, hidden_dim)
        self.attn = nn.MultiheadAttention(hidden_dim, 4, batch_first=True)
        self.output_proj = nn.Linear(hidden_dim, output_dim)

    def embed(self, times):
        return torch.stack([embedding(times) for embedding in self.time_embeddings], 2)

    def forward(self, values, times, mask):
        count = len(self.time_embeddings)
        keys = (self.value_proj(values)[:, :, None] + self.embed(times)).flatten(1, 2)
        grid = torch.linspace(0, 1, 16, device=values.device).expand(len(values), 16)
        queries = self.embed(grid[..., None]).flatten(1, 2)
        padding = ~mask.bool().repeat_interleave(count, 1)  # all of a sample's: NaN gradients
        attended, _ = self.attn(queries, keys, keys, key_padding_mask=padding)
        return self.output_proj(attended.unflatten(1, (16, count)).mean(2))


class MultimodalEncoderWithMissing(nn.Module):
    def __init__(self, modal_encoders, modal_dims, hidden_dim):
        super().__init__()
        self.modal_encoders = nn.ModuleDict(modal_encoders)
        self.modal_projs = nn.ModuleDict(
            {name: nn.Linear(modal_dims[name], hidden_dim) for name in modal_encoders}
        )
        self.missing_embedding = nn.ParameterDict(
            {name: 0.02 * torch.randn(1, 1, hidden_dim) for name in modal_encoders}
        )

    def forward(self, modal_data):
        encoded = {}
        for name, encoder in self.modal_encoders.items():
            if name not in modal_data:
                raise ValueError(name)
            *series, is_present = modal_data[name]
            share = is_present.float()[:, None, None]
            found = self.modal_projs[name](encoder(*series))
            encoded[name] = share * found + (1 - share) * self.missing_embedding[name]
        return encoded


class FuseMoEForClassification(nn.Module):
    def __init__(self, modal_configs, hidden_dim=256, num_experts=8, num_classes=2):
        super().__init__()
        half = hidden_dim // 2
        dims = {name: config.get("output_dim", half) for name, config in modal_configs.items()}
        encoders = {
            name: IrregularTimeEncoder(config["input_dim"], half, dims[name])
            for name, config in modal_configs.items()
        }
        self.multimodal_encoder = MultimodalEncoderWithMissing(encoders, dims, hidden_dim)
        self.moe_layers = nn.ModuleList(
            SeparatedRouterMoELayer(hidden_dim, num_experts) for _ in range(4)
        )
        self.classifier = nn.Sequential(
            nn.Linear(hidden_dim, half), nn.ReLU(), nn.Dropout(0.3), nn.Linear(half, num_classes)
        )

    def forward(self, modal_data, return_gates=False):
        encoded = self.multimodal_encoder(modal_data)  # and the MoE layers are never called
        logits = self.classifier(torch.stack(list(encoded.values())).mean((0, 2)))
        return (logits, []) if return_gates else logits
