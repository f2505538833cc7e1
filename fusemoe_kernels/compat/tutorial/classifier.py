"""The tutorial's whole model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.compat.state import State, warn_once_per_load
from fusemoe_kernels.compat.tutorial.encoders import (
    IrregularTimeEncoder,
    ModalData,
    MultimodalEncoderWithMissing,
)
from fusemoe_kernels.compat.tutorial.mixture import SeparatedRouterMoELayer
from fusemoe_kernels.runtime.checks import check_int, python_arguments


class FuseMoEForClassification(nn.Module):
    """The tutorial's model: encoders, four mixture layers, a mean over tokens, and a classifier.

    Unlike the tutorial's, this model runs its mixture layers: each one's output is added to every
    modality's tokens. A checkpoint of the tutorial's loads with a warning, but those layers were
    never trained, so its logits change. Train it further, or keep your class and call
    `fk.accelerate`.

    Args:
        modal_configs: For each modality, a dict with "input_dim" and optionally "output_dim".
        hidden_dim: The width of the tokens.
        num_experts: The number of experts in each layer.
        num_classes: The number of logits.
    """

    @python_arguments
    def __init__(
        self,
        modal_configs: Mapping[str, Mapping[str, int]],
        hidden_dim: int = 256,
        num_experts: int = 8,
        num_classes: int = 2,
    ) -> None:
        super().__init__()
        check_int("hidden_dim", hidden_dim, 8)
        check_int("num_experts", num_experts, 2)
        check_int("num_classes", num_classes, 1)
        if not modal_configs or any("input_dim" not in c for c in modal_configs.values()):
            raise ValueError(
                f"modal_configs must give each modality an 'input_dim', got {modal_configs!r}"
            )
        self.hidden_dim, half = hidden_dim, hidden_dim // 2
        dims = {name: config.get("output_dim", half) for name, config in modal_configs.items()}
        encoders = {
            name: IrregularTimeEncoder(config["input_dim"], half, dims[name])
            for name, config in modal_configs.items()
        }
        self.multimodal_encoder = MultimodalEncoderWithMissing(encoders, dims, hidden_dim)
        layers = [SeparatedRouterMoELayer(hidden_dim, num_experts, top_k=2) for _ in range(4)]
        self.moe_layers = nn.ModuleList(layers)
        self.classifier = nn.Sequential(
            nn.Linear(hidden_dim, half), nn.ReLU(), nn.Dropout(0.3), nn.Linear(half, num_classes)
        )
        for layer in layers:
            for name in modal_configs:
                layer.add_modal_router(name)

    def forward(
        self, modal_data: ModalData, return_gates: bool = False
    ) -> Tensor | tuple[Tensor, list[dict[str, Tensor]]]:
        """Classify a batch.

        Args:
            modal_data: As `MultimodalEncoderWithMissing` takes it.
            return_gates: Whether to return the routers' probabilities too.

        Returns:
            The logits `[B, num_classes]`; with `return_gates`, also a list with `{name: [B, 16,
            num_experts]}` for each layer.
        """
        tokens = self.multimodal_encoder(modal_data)
        gates = []
        for layer in self.moe_layers:
            if return_gates:
                fused, probabilities = layer(tokens, return_gates=True)
                gates.append(dict(zip(tokens, probabilities, strict=True)))
            else:
                fused = layer(tokens)
            tokens = {name: x + fused for name, x in tokens.items()}
        logits = self.classifier(torch.stack(list(tokens.values())).mean((0, 2)))
        return (logits, gates) if return_gates else logits

    def _load_from_state_dict(self, state_dict: State, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        saved = [key for key in state_dict if key.startswith(f"{prefix}moe_layers.")]
        if saved and not any(".modal_routers." in key for key in saved):
            beside = state_dict[saved[0]]
            for key, router in self.moe_layers.named_parameters(f"{prefix}moe_layers"):
                if ".modal_routers." in key:
                    fresh = beside.new_empty(router.shape)
                    state_dict[key] = nn.init.xavier_uniform_(fresh)
            warn_once_per_load(
                "this checkpoint has no routers: the tutorial's model never ran its MoE layers. "
                "This one runs them, with new routers, so train it further before using it",
                rest[-1],
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
