"""The calls on which an original and its stand-in must agree."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusemoe_kernels.compat import mtan
from fusemoe_kernels.compat.experts import FUSED_ACTIVATIONS, flat_list
from fusemoe_kernels.compat.swap.differences import NOISE_STAYS, NOISE_STOPS
from fusemoe_kernels.compat.swap.modes import InPlaceOfZeros, marked_as_dropped
from fusemoe_kernels.compat.swap.source import signature_of

Draw = Callable[..., Tensor]  # draw(*shape): random numbers that leave torch's generator alone


class Trial(NamedTuple):
    """`old(*inputs)` must agree with one of `new`. Both modules are in mode `training`.

    With each of `new` come the changes to report if that is the one.
    """

    what: str
    training: bool
    inputs: list[Tensor]
    old: Callable[..., Any]
    new: dict[Callable[..., Any], list[str]]
    original_may_raise: bool = False


def attention(old: Any, new: Any, draw: Draw) -> Iterator[Trial]:
    query, key = draw(5, 6, new.embed_time), draw(5, 13, new.embed_time)
    value, observed = draw(5, 13, new.dim), (draw(5, 13, new.dim) > 0).float()
    # A channel and a sample with no observation, and a mask that counts them.
    observed[0, :, 0], observed[1] = 0, 0
    observed[2] *= 2
    of_mtan = isinstance(new, mtan.multiTimeAttention)
    steps = observed[..., :1].long() if of_mtan else observed[..., 0].long()

    def trial(
        what: str, training: bool, inputs: list[Tensor], mask: Any, p: float, **given: Any
    ) -> Trial:
        def expected(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return new(query, key, marked_as_dropped(value, p), mask, None)

        return Trial(what, training, inputs, lambda *x: old(*x, mask, **given), {expected: []})

    encoding, decoding = [query[:1], key, value], [query, key[:1], value]
    for training in (False, True):
        default = 0.1 if training and not of_mtan else 0.0
        yield trial("with a mask for each channel", training, encoding, observed, default)
        yield trial("with a mask for each step", training, encoding, steps, default)
        yield trial("with a shared key and no mask", training, decoding, None, default)
        dropout = nn.Dropout(0.25).train(training) if of_mtan else 0.25
        yield trial("with dropout", training, encoding, observed, 0.25 * training, dropout=dropout)
    lone = [x[2:3, :1] for x in (query, key, value)]
    yield trial("of one sample with one step", False, lone, observed[2:3, :1], 0.0)


class IgnoredModalities:
    """Raises if it is used for anything."""


def mixture(old: Any, new: Any, draw: Draw) -> Iterator[Trial]:
    activation, expected = (flat_list(m.experts)[0].get_submodule("activation") for m in (old, new))
    if new._blueprint.hidden_act in FUSED_ACTIVATIONS:
        far = 20 * draw(64, 1)
        yield Trial(
            "of the activation", True, [far], lambda x: activation(x.clone()), {expected: []}
        )
    else:  # the stand-in will call the layer's own, whatever it does
        for expert in flat_list(old.experts) + flat_list(new.experts):
            expert.activation = nn.Tanh()
    # A hook has the experts called, and so their dropout is the kind that the probe can mark.
    flat_list(new.experts)[0].register_forward_hook(lambda *_: None)
    joint = hasattr(new, "outer") or new.router_type == "joint"
    if joint:
        inputs = list(draw(32, new.input_size).tensor_split(new.num_modalities, 1))
    else:
        inputs = [draw(32, new.w_gate[0].shape[0]) for _ in range(new.num_modalities)]
    inputs[0][1] = 0  # as a missing modality often is

    def call(module: Any, *x: Tensor, noisy: bool = True, **given: Any) -> Any:
        before, module.noisy_gating = module.noisy_gating, noisy
        try:
            return module(list(x), **given)
        finally:
            module.noisy_gating = before

    def with_noise_left_on(*x: Tensor) -> Any:
        new.train().experts.eval()
        return call(new, *x)

    def trial(what: str, training: bool, may_raise: bool = False, **given: Any) -> Trial:
        old_call, new_call = (functools.partial(call, m, **given) for m in (old, new))
        return Trial(what, training, inputs, old_call, {new_call: []}, may_raise)

    yield trial("with its balance loss", True, loss_coef=1.0)
    if "modalities" in signature_of(old.forward).parameters:
        yield trial("with modalities", True, modalities=IgnoredModalities())
    in_eval = trial("with default arguments", False)
    as_built = functools.partial(call, new)  # which a user who has mended the noise agrees with
    stops, stays = ([NOISE_STOPS], [NOISE_STAYS]) if new.noisy_gating else ([], [])
    yield in_eval._replace(new={with_noise_left_on: stops, as_built: stays})
    yield trial("of one row", True, may_raise=True)._replace(inputs=[x[:1] for x in inputs])
    for training in (False, True):
        yield trial("with train=False", training, may_raise=True, train=False)
    if not new.noisy_gating:
        yield trial("without noise", True, may_raise=True, noisy=False, loss_coef=1.0)


def hierarchical_mixture(old: Any, new: Any, draw: Draw) -> Iterator[Trial]:
    yield from mixture(old, new, draw)
    # The original makes routers of zeros inside forward, which would hide a change to its gates.
    routers = {count: draw(count, new.input_size).T / 2 for count in new.num_experts}
    filling = InPlaceOfZeros(list(routers.values()))
    old.noisy_gating = new.noisy_gating = True

    def old_call(x: Tensor) -> Any:
        with filling:
            return old([x], loss_coef=1.0)

    def new_call(x: Tensor) -> Any:
        for weight in (*new.outer.parameters(), *new.inner.parameters()) if filling.used else ():
            weight.detach().copy_(routers[weight.shape[-1]])
        return new([x], loss_coef=1.0)

    # With fewer rows than features, no other zeros have a router's shape.
    x = draw(min(32, new.input_size - 1), new.input_size)
    yield Trial("with routers other than 0", True, [x], old_call, {new_call: []}, len(x) == 0)


def gate(old: Any, new: Any, draw: Draw) -> Iterator[Trial]:
    x = draw(32, new.hidden_dim) * min(new.temperature, 1)
    with torch.no_grad():  # however low the temperature, keep the softmax from saturating
        for module in (old, new):
            module.expert_embeddings *= min(new.temperature, 1)
    for training in (False, True):
        yield Trial("on random tokens", training, [x], old, {new: []})


def separated_layer(old: Any, new: Any, draw: Draw) -> Iterator[Trial]:
    names = list(dict.fromkeys([*new.modal_routers, "first", "second"]))
    for setting in [name for name in vars(old) if "capacity" in name]:
        for module in (old, new):
            setattr(module, setting, 0.25)  # low enough to show, if it has any effect
    for name in names:
        embeddings = draw(new.num_experts, new.hidden_dim)
        for module in (old, new):
            module.add_modal_router(name)
            module.modal_routers[name].expert_embeddings = nn.Parameter(embeddings.clone())
    inputs = [draw(5, 6, new.hidden_dim) for _ in names]

    def call(module: Any, *x: Tensor) -> Tensor:
        return module(dict(zip(names, x, strict=True)))

    for training in (False, True):
        old_call, new_call = (functools.partial(call, module) for module in (old, new))
        yield Trial("on several modalities", training, inputs, old_call, {new_call: []})


def encoder(old: Any, new: Any, draw: Draw) -> Iterator[Trial]:
    inputs = [draw(5, 17, new.input_dim), draw(5, 17, 1)]
    mask = draw(5, 17) > 0
    mask[:, 0], mask[0, 1] = True, False
    for training in (False, True):
        old_call, new_call = (lambda *x, m=module: m(*x, mask) for module in (old, new))
        yield Trial("on padded series", training, inputs, old_call, {new_call: []})
