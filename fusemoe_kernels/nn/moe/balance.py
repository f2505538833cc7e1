"""The auxiliary loss of a layer."""

from collections.abc import Mapping

from torch import Tensor, nn

from fusemoe_kernels.nn.gates.calls import rule_of
from fusemoe_kernels.nn.gates.choices import log_scores
from fusemoe_kernels.nn.gates.top_k import Noise
from fusemoe_kernels.ops.gate.functions import balance_loss
from fusemoe_kernels.ops.gate.gating import LOSSES, Gating
from fusemoe_kernels.runtime.checks import check_choice, check_number

Balance = str | Mapping[str, float] | None


def balance_terms(balance: Balance, *, compares_modalities: bool) -> dict[str, float]:
    """A layer's `balance` argument, as each loss's weight."""
    if balance is None:
        return {}
    terms = balance if isinstance(balance, Mapping) else {balance: 1.0}
    for kind, weight in terms.items():
        check_choice("balance", kind, LOSSES)
        check_number(f"balance[{kind!r}]", weight)
    if "entropy" in terms and not compares_modalities:
        raise ValueError(
            'balance="entropy" compares modalities that share a pool: '
            'it needs a MultimodalMoE with router "joint" or "permod"'
        )
    return dict(terms)


def auxiliary_loss(
    gate: nn.Module,
    gating: Gating,
    noise: Noise | None,
    terms: Mapping[str, float],
    coef: float,
    routers: int = 1,
    modalities: int = 1,
) -> Tensor:
    """The weighted sum of `terms`. Tokens come in equal runs, for each router or modality."""
    # The smooth estimate of the load knows of no bias or groups. With those, the load is counted.
    values, scale = noise if noise is not None and rule_of(gate).follows_logits else (None, None)
    total = None
    for kind, weight in terms.items():
        if kind == "cv2":
            loss = balance_loss(
                gating, kind, groups=routers, coef=coef * weight, noise=values, noise_scale=scale
            )
        else:
            scored = gating._replace(logits=log_scores(gating.logits, rule_of(gate)))
            groups = modalities if kind == "entropy" else routers
            loss = balance_loss(scored, kind, groups=groups, coef=coef * weight)
        total = loss if total is None else total + loss
    return gating.logits.new_zeros(()) if total is None else total
