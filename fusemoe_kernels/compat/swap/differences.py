"""What a layer will do differently as a stand-in, beyond rounding, in the report's words."""

from typing import Any

from torch import nn

NO_SECOND_DERIVATIVE = 'a second derivative raises, except inside fk.use_backend("reference")'
NOISE_STOPS = (
    "its noise stops in .eval() for each router whose w_gate is not 0, which changes eval results"
)
NOISE_STAYS = "its noise stays on in .eval() for each router whose w_gate is still 0"
_OTHER_DROPOUT = "a seed gives another dropout pattern, and other random numbers after it"
_TIES = "a tie between experts goes to the lower index"
_AUTOCAST = "under autocast it routes in float32, so a near tie may fall the other way"


def attention(layer: Any) -> list[str]:
    return [
        "a masked cell has no weight, even if it holds NaN or the real scores are very low",
        _OTHER_DROPOUT,
        NO_SECOND_DERIVATIVE,
    ]


def mixture(layer: Any) -> list[str]:
    if hasattr(layer, "outer"):
        own = "a seed gives its inner routers other noise"
    else:
        own = "a log mixture below -104 is exact, where the original jumps to -36"
    drops = any(isinstance(part, nn.Dropout) and part.p > 0 for part in layer.modules())
    return [own, *[_OTHER_DROPOUT] * drops, _TIES, _AUTOCAST, NO_SECOND_DERIVATIVE]


def gate(layer: Any) -> list[str]:
    return [NO_SECOND_DERIVATIVE]


def separated_layer(layer: Any) -> list[str]:
    idle = "an idle expert's gradient is 0 and not None, so weight decay and momentum reach it"
    return [idle, _TIES, _AUTOCAST, NO_SECOND_DERIVATIVE]


def encoder(layer: Any) -> list[str]:
    return ["a wholly masked sample, or NaN in the padding, no longer gives NaN"]


def lost_methods(old: type, new: type) -> list[str]:
    lost = [name for name in dir(old) if not name.startswith("_") and not hasattr(new, name)]
    return [f"it no longer has {', '.join(lost)}"] if lost else []
