"""For each original class: how to read its settings, and which calls to probe it with."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from fusemoe_kernels.compat import fusemoe, mtan, tutorial
from fusemoe_kernels.compat.swap import differences, trials, vocabulary
from fusemoe_kernels.compat.swap.report import LeftAlone
from fusemoe_kernels.compat.swap.source import signature_of
from fusemoe_kernels.compat.swap.vocabulary import Vocabulary

_HIDDEN_ACTS = {
    "GELUActivation": "gelu",
    "NewGELUActivation": "gelu_new",
    "FastGELUActivation": "gelu_fast",
    "QuickGELUActivation": "quick_gelu",
    "ClippedGELUActivation": "gelu_10",
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "MishActivation": "mish",
    "LinearActivation": "linear",
    "ReLU": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}


class Recipe(NamedTuple):
    construct: Callable[[Any], nn.Module]
    trials: Callable[[Any, Any, trials.Draw], Iterator[trials.Trial]]
    vocabulary: Vocabulary
    differences: Callable[[Any], list[str]]
    called: tuple[str, ...] = ()  # the children that the stand-in keeps and calls as they are

    def build(self, module: nn.Module) -> nn.Module:
        """The stand-in with `module`'s settings and mode, on the meta device."""
        try:
            with torch.device("meta"):
                stand_in = self.construct(module)
            for name in self.called:
                module.get_submodule(name)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise LeftAlone(f"it has the original's name but not its structure ({error})") from None
        return stand_in


def _attention(module: Any) -> nn.Module:
    dropout = signature_of(module.forward).parameters["dropout"].default
    family = mtan if dropout is None else fusemoe
    if len(module.linears) != 3:
        raise ValueError(f"it has {len(module.linears)} linears")
    return family.multiTimeAttention(module.dim, module.nhidden, module.embed_time, module.h)


def _mixture(module: Any, kind: Any, **options: Any) -> nn.Module:
    expert = _first_of_alike([part for part in module.experts.modules() if hasattr(part, "fc1")])
    activation = type(expert.activation).__name__
    if activation not in _HIDDEN_ACTS:
        raise LeftAlone(f"its experts' activation, {activation}, is not one of the original's")
    config = fusemoe.MoEConfig(
        module.num_experts,
        module.input_size,
        module.hidden_size,
        module.output_size,
        module.router_type,
        module.gating,
        module.num_modalities,
        top_k=module.k,
        noisy_gating=module.noisy_gating,
        dropout=expert.dropout.p,
        hidden_act=_HIDDEN_ACTS[activation],
        **options,
    )
    return kind(config)


def _gate(module: Any) -> nn.Module:
    num_experts, width = module.expert_embeddings.shape
    return tutorial.LaplaceGating(width, num_experts, module.temperature, module.use_l2)


def _separated_layer(module: Any) -> nn.Module:
    width = _first_of_alike(list(module.experts))[0].in_features
    factor = getattr(module, "expert_capacity_factor", 1.0)
    stand_in = tutorial.SeparatedRouterMoELayer(width, len(module.experts), factor, module.top_k)
    for name in module.modal_routers:  # for the probe, in case some name is treated apart
        stand_in.add_modal_router(name)
    return stand_in.train(module.training)


def _encoder(module: Any) -> nn.Module:
    sizes = module.value_proj.in_features, module.attn.embed_dim, module.output_proj.out_features
    return tutorial.IrregularTimeEncoder(*sizes, len(module.time_embeddings))


def _first_of_alike(experts: list[Any]) -> Any:
    """The probe may not reach every expert, so one must stand for all."""
    if any(_settings(expert) != _settings(experts[0]) for expert in experts):
        raise LeftAlone("its experts differ from each other in a layer, a setting or their mode")
    return experts[0]


def _settings(expert: nn.Module) -> list[object]:
    return [
        (
            name,
            type(part),
            {k: v for k, v in vars(part).items() if isinstance(v, float | int | str)},
        )
        for name, part in expert.named_modules()
    ]


RECIPES = {
    "multiTimeAttention": Recipe(
        _attention, trials.attention, vocabulary.ATTENTION, differences.attention, ("linears",)
    ),
    "MoE": Recipe(
        lambda module: _mixture(module, fusemoe.MoE, disjoint_top_k=module.disjoint_k),
        trials.mixture,
        vocabulary.MIXTURE,
        differences.mixture,
    ),
    "HierarchicalMoE": Recipe(
        lambda module: _mixture(module, fusemoe.HierarchicalMoE),
        trials.hierarchical_mixture,
        vocabulary.MIXTURE,
        differences.mixture,
    ),
    "LaplaceGating": Recipe(_gate, trials.gate, vocabulary.GATE, differences.gate),
    "SeparatedRouterMoELayer": Recipe(
        _separated_layer,
        trials.separated_layer,
        vocabulary.SEPARATED_LAYER,
        differences.separated_layer,
        ("modal_routers",),
    ),
    "IrregularTimeEncoder": Recipe(
        _encoder,
        trials.encoder,
        vocabulary.ENCODER,
        differences.encoder,
        ("value_proj", "output_proj"),
    ),
}
NOT_SWAPPED = {
    "MultimodalEncoderWithMissing": "it only calls its parts, which are swapped on their own",
    "FuseMoEForClassification": (
        "the original never runs its MoE layers and the stand-in does, which would change your "
        "results; its parts are swapped on their own"
    ),
}
