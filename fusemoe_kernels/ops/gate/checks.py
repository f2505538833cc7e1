"""The argument checks of the gate operations."""

from torch import Tensor

from fusemoe_kernels.ops.gate.gating import (
    GATES,
    LOSSES,
    MAX_EXPERTS,
    MAX_WIDTH,
    SCORES,
    UNNORMALIZED,
    Gating,
    Rule,
    renormalizes,
)
from fusemoe_kernels.runtime.checks import (
    INTEGERS,
    check_choice,
    check_int,
    check_number,
    check_positive,
    check_same,
    check_same_device,
    check_tensor,
    to_python,
)
from fusemoe_kernels.runtime.plain import once_per_signature

# The arguments of `check_rule` from k on: k, normalize, score, scale, expert_groups and top_groups.
Options = tuple[int, str | None, str, float, int, int | None]


@once_per_signature
def check_gate(
    x: Tensor,
    centroids: Tensor,
    kind: str,
    temperature: float,
    noise: Tensor | None,
    token_mask: Tensor | None,
    selection_bias: Tensor | None,
    options: Options,
) -> Rule:
    grouped = isinstance(centroids, Tensor) and centroids.ndim == 3
    check_tensor("x", x, "G, ..., D" if grouped else "..., D")
    check_tensor("centroids", centroids, "G, E, D" if grouped else "E, D")
    check_same("width", "x", x.shape[-1], "centroids", centroids.shape[-1])
    if grouped:
        check_same("number of routers", "x", x.shape[0], "centroids", centroids.shape[0])
    check_same("device", "centroids", centroids.device, "x", x.device)
    check_int("the number of experts in centroids", centroids.shape[-2], 1, MAX_EXPERTS)
    check_int("the width of centroids", centroids.shape[-1], 0, MAX_WIDTH)
    check_choice("kind", kind, GATES)
    check_positive("temperature", temperature)
    rule = check_rule(centroids.shape[-2], *options)
    _check_beside("x", x, centroids.shape[-2], noise, token_mask, selection_bias)
    return rule


@once_per_signature
def check_select(
    logits: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    selection_bias: Tensor | None,
    options: Options,
) -> Rule:
    _check_logits("logits", logits)
    rule = check_rule(logits.shape[-1], *options)
    _check_beside("logits", logits, logits.shape[-1], noise, token_mask, selection_bias)
    return rule


def _check_logits(name: str, logits: Tensor) -> None:
    check_tensor(name, logits, "..., E")
    check_int(f"the number of experts in {name}", logits.shape[-1], 1, MAX_EXPERTS)


def check_rule(
    experts: int,
    k: int,
    normalize: str | None,
    score: str,
    scale: float,
    expert_groups: int,
    top_groups: int | None,
) -> Rule:
    """The options of the choice, as the kernels take them. Layers check theirs when made."""
    k, scale = to_python(k), to_python(scale)
    expert_groups, top_groups = to_python(expert_groups), to_python(top_groups)
    check_int("k", k, 1, experts)
    check_choice("score", score, SCORES)
    check_choice("normalize", normalize, (None, "topk", *UNNORMALIZED.values()))
    if normalize not in (None, "topk", UNNORMALIZED[score]):
        raise ValueError(
            f"with score={score!r}, normalize must be 'topk' or {UNNORMALIZED[score]!r}, "
            f"got {normalize!r}"
        )
    check_positive("scale", scale)
    check_int("expert_groups", expert_groups, 1)
    if experts % expert_groups:
        raise ValueError(f"expert_groups must divide the {experts} experts, got {expert_groups}")
    if top_groups is not None:
        check_int("top_groups", top_groups, 1)
        if top_groups > expert_groups:
            raise ValueError(
                f"top_groups must be at most expert_groups = {expert_groups}, got {top_groups}"
            )
        if k > (admitted := top_groups * (experts // expert_groups)):
            raise ValueError(
                f"k must be at most the {admitted} experts in top_groups = {top_groups} groups, "
                f"got {k}"
            )
    if top_groups is None or top_groups == expert_groups:
        expert_groups = top_groups = 1
    sigmoid, renormalize = bool(score == "sigmoid"), bool(renormalizes(normalize, k))
    return Rule(k, sigmoid, renormalize, float(scale), expert_groups, top_groups)


def _check_beside(
    name: str,
    tokens: Tensor,
    experts: int,
    noise: Tensor | None,
    token_mask: Tensor | None,
    bias: Tensor | None,
) -> None:
    """The optional tensors fit `tokens`, the argument `name`, which has a row for each token."""
    if bias is not None:
        per_router = isinstance(bias, Tensor) and bias.ndim == 2 and tokens.ndim > 1
        check_tensor("selection_bias", bias, "G, E" if per_router else "E")
        check_same("number of experts", "selection_bias", bias.shape[-1], "the logits", experts)
        if per_router:
            check_same("number of routers", "selection_bias", bias.shape[0], name, tokens.shape[0])
        check_same("device", "selection_bias", bias.device, name, tokens.device)
    if noise is not None:
        check_tensor("noise", noise, "..., E")
        check_same("shape", "noise", noise.shape, "the logits", (*tokens.shape[:-1], experts))
        check_same("device", "noise", noise.device, name, tokens.device)
    if token_mask is not None:
        check_tensor("token_mask", token_mask, "...", None)
        check_same("token axes", "token_mask", token_mask.shape, name, tokens.shape[:-1])
        check_same("device", "token_mask", token_mask.device, name, tokens.device)


@once_per_signature
def check_balance(
    gating: Gating,
    kind: str,
    groups: int,
    coef: float,
    noise: Tensor | None,
    noise_scale: Tensor | None,
) -> None:
    if not isinstance(gating, tuple) or len(gating) != 3:
        raise TypeError(f"gating must be a Gating, got {type(gating).__name__}")
    weights, indices, logits = gating
    check_tensor("gating.weights", weights, "..., k")
    check_tensor("gating.indices", indices, "..., k", INTEGERS)
    _check_logits("gating.logits", logits)
    check_same("shape", "gating.weights", weights.shape, "gating.indices", indices.shape)
    leading = logits.shape[:-1]
    check_same("token axes", "gating.indices", indices.shape[:-1], "gating.logits", leading)
    check_int("the number of choices in gating.indices", indices.shape[-1], 1, logits.shape[-1])
    check_choice("kind", kind, LOSSES)
    check_number("coef", coef)
    check_int("groups", groups, 1)
    tokens = logits.numel() // logits.shape[-1]
    if tokens % groups:
        raise ValueError(f"groups must divide the {tokens} tokens of gating, got {groups}")
    for name, tensor in (("noise", noise), ("noise_scale", noise_scale)):
        if tensor is not None:
            check_tensor(name, tensor, "..., E")
            check_same("shape", name, tensor.shape, "gating.logits", logits.shape)
    if (noise is None) != (noise_scale is None):
        raise ValueError("noise and noise_scale must be given together, got only one of them")
    check_same_device(
        logits=logits, weights=weights, indices=indices, noise=noise, noise_scale=noise_scale
    )
