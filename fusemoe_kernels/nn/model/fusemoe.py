"""The FuseMoE model."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from fusemoe_kernels.nn.attention import MultiTimeAttention
from fusemoe_kernels.nn.checks import (
    check_modalities,
    distinct_names,
    named_modules,
    refuse_per_sample_gradients,
)
from fusemoe_kernels.nn.dropout import Dropout
from fusemoe_kernels.nn.model.blocks import AttentionMixer, FusionBlock, LinearMixer, StaticEncoder
from fusemoe_kernels.nn.model.missing import MissingModalities
from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.nn.moe.balance import Balance
from fusemoe_kernels.nn.moe.multimodal import MultimodalMoE
from fusemoe_kernels.nn.moe.parts import GateArgument
from fusemoe_kernels.nn.moe.planning import Routing
from fusemoe_kernels.nn.names import KEY, SavesNames
from fusemoe_kernels.nn.weights import Device, dtype_of
from fusemoe_kernels.ops.tokens.functions import pool_tokens
from fusemoe_kernels.ops.tokens.reference import by_time, presence
from fusemoe_kernels.runtime.checks import (
    check_choice,
    check_int,
    check_number,
    check_same,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members, once_per_signature

Inputs = Mapping[str, Sequence[Any]]

MIXERS = ("cross", "time", "attention")
POOLINGS = ("mean", "last", "max")


class FuseMoE(SavesNames):
    """A model of irregular, incomplete modalities, given as {name: number of channels}.

    Each modality is encoded onto `num_queries` times, or replaced by a learned embedding where it
    is missing. `depth` residual blocks mix the tokens over time and pass them through the experts.
    A linear head reads each modality's pooled tokens.

    static             the modalities without times
    hidden             the experts' hidden size; by default twice the width
    mixer              "cross" (linear, over the tokens of all modalities), "time" (linear, within
                       each modality) or "attention" (self-attention over all, with `num_heads`)
    pooling            "mean", "last" or "max", or several joined by "+"
    dropout            after each mixer, inside the experts and before the head
    attention_dropout, modality_dropout, missing_penalty
                       the `dropout` of MultiTimeAttention, and MissingModalities' two options
    checkpoint         recompute each block in the backward pass, to save memory

    The other keywords go to MultiTimeAttention and MultimodalMoE. A module passed as `gate` or
    `experts` is shared by all blocks.
    """

    @python_arguments
    def __init__(
        self,
        modalities: Mapping[str, int],
        num_outputs: int,
        *,
        static: Iterable[str] = (),
        width: int = 128,
        depth: int = 2,
        mixer: str = "cross",
        pooling: str = "mean+last",
        dropout: float = 0.0,
        checkpoint: bool = False,
        embed_time: int = 64,
        num_heads: int = 8,
        num_queries: int = 48,
        time_range: tuple[float, float] = (0.0, 1.0),
        counts: bool = False,
        attention_dropout: float = 0.0,
        modality_dropout: float = 0.0,
        missing_penalty: float = 0.0,
        hidden: int | None = None,
        num_experts: int = 8,
        top_k: int = 2,
        router: str = "permod",
        gate: GateArgument = "laplace",
        temperature: float = 1.0,
        normalize: str | None = None,
        score: str = "softmax",
        scale: float = 1.0,
        bias_rate: float | None = None,
        expert_groups: int = 1,
        top_groups: int | None = None,
        noisy: bool = False,
        explore: float = 0.0,
        experts: nn.Module | None = None,
        shared_experts: int | nn.Module = 0,
        shared_gate: bool = False,
        activation: str = "gelu",
        bias: bool = True,
        capacity_factor: float | None = None,
        overflow: str = "drop",
        priority: str = "position",
        min_share: float = 0.0,
        balance: Balance = "cv2",
        balance_coef: float = 0.01,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(modalities, Mapping):
            raise TypeError(
                f"modalities must be a dict {{name: channels}}, got {type(modalities).__name__}"
            )
        names = distinct_names("modalities", modalities)
        if isinstance(static, str):
            raise TypeError(f"static must be a list of names, got the string {static!r}")
        self.modalities, self.static = dict(modalities), tuple(static)
        for name in self.static:
            check_choice("static", name, names)
        for name, channels in modalities.items():
            check_int(f"modalities[{name!r}]", channels, 1)
        check_int("num_outputs", num_outputs, 1)
        check_int("width", width, 1)
        check_int("depth", depth, 0)
        check_int("num_queries", num_queries, 1)
        check_number("dropout", dropout, 0, 1)
        check_choice("mixer", mixer, MIXERS)
        self.pooling = tuple(str(pooling).split("+"))
        for kind in self.pooling:
            check_choice("pooling", kind, POOLINGS)
        self.width, self.num_queries, self.checkpoint = width, num_queries, checkpoint
        self.num_features = len(self.pooling) * len(names) * width
        placement: dict[str, Any] = {"device": device, "dtype": dtype}

        def new_encoder(name: str) -> nn.Module:
            if name in self.static:
                return StaticEncoder(modalities[name], width, **placement)
            return MultiTimeAttention(
                modalities[name],
                width,
                embed_time=embed_time,
                num_heads=num_heads,
                num_queries=num_queries,
                time_range=time_range,
                counts=counts,
                dropout=attention_dropout,
                **placement,
            )

        def new_mixer() -> nn.Module:
            if mixer == "attention":
                return AttentionMixer(len(names) * num_queries, width, num_heads, **placement)
            if mixer == "cross":
                return LinearMixer(1, len(names) * num_queries, **placement)
            return LinearMixer(len(names), num_queries, **placement)

        def new_moe() -> MultimodalMoE:
            return MultimodalMoE(
                names,
                width,
                2 * width if hidden is None else hidden,
                num_experts,
                top_k,
                router=router,
                gate=gate,
                temperature=temperature,
                normalize=normalize,
                score=score,
                scale=scale,
                bias_rate=bias_rate,
                expert_groups=expert_groups,
                top_groups=top_groups,
                noisy=noisy,
                explore=explore,
                experts=experts,
                shared_experts=shared_experts,
                shared_gate=shared_gate,
                activation=activation,
                dropout=dropout if experts is None else 0.0,
                bias=bias,
                capacity_factor=capacity_factor,
                overflow=overflow,
                priority=priority,
                min_share=min_share,
                balance=balance,
                balance_coef=balance_coef,
                **placement,
            )

        self.encoders = named_modules("modalities", {name: new_encoder(name) for name in names})
        self.missing = MissingModalities(
            names, width, dropout=modality_dropout, penalty=missing_penalty, **placement
        )
        self.blocks = nn.ModuleList(
            FusionBlock(new_mixer(), new_moe(), dropout, **placement) for _ in range(depth)
        )
        self.dropout = Dropout(dropout)
        self.head = nn.Linear(self.num_features, num_outputs, **placement)

    def stacked_names(self) -> dict[str, list[str]]:
        return {"modalities": list(self.modalities), "pooling": list(self.pooling)}

    def forward(
        self, inputs: Inputs, *, routing: Sequence[Routing] | None = None
    ) -> tuple[Tensor, Tensor]:
        """{name: (values, times, mask)} -> (raw outputs [B, num_outputs], aux_loss).

        A static modality comes as (values [B, C], mask). A modality is missing for a sample whose
        mask is all False, and for the whole batch if its name is left out.
        """
        features, aux_loss = self.encode(inputs, routing=routing)
        dropout, head = members(self, "dropout", "head")
        return head(dropout(features)), aux_loss

    def encode(
        self, inputs: Inputs, *, routing: Sequence[Routing] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The pooled features [B, num_features] that the head reads, and the auxiliary loss."""
        if routing is not None:
            check_same("length", "routing", len(routing), "the blocks", len(self.blocks))
        x, aux_loss = self._tokens(inputs)
        for i, block in enumerate(self.blocks):
            own = None if routing is None else routing[i]
            if self.checkpoint and torch.is_grad_enabled():
                x, loss = torch.utils.checkpoint.checkpoint(block, x, own, use_reentrant=False)
            else:
                x, loss = block(x, own)
            aux_loss = aux_loss + loss
        return pool_tokens(x, self.pooling), aux_loss

    @torch.no_grad()
    def decide(self, inputs: Inputs) -> list[Routing]:
        """Each block's routing. Calls given the result as `routing=` skip all gates and plans."""
        x, _ = self._tokens(inputs)
        routing = []
        for block in self.blocks:
            routing.append(cast(FusionBlock, block).decide(x))
            if len(routing) < len(self.blocks):
                x, _ = block(x, routing[-1])
        return routing

    def extra_repr(self) -> str:
        return f"{self.modalities}, static={self.static}, pooling={'+'.join(self.pooling)!r}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if prefix + KEY not in state:
            # Format 1 lists the encoders first and in order, unless the file sorted its keys.
            paths = [key[len(prefix) :].split(".") for key in state if key.startswith(prefix)]
            parts = [path[1] if path[0] == "encoders" else "." + path[0] for path in paths]
            runs = [part for part, _ in itertools.groupby(parts)]
            saved, after = runs[: len(self.modalities)], runs[len(self.modalities) :]
            if sorted(saved) == sorted(self.modalities) and after[:1] == [".missing"]:
                self._check_names({"modalities": saved})
        super()._load_from_state_dict(state, prefix, *rest)

    def _tokens(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """What the first block gets, [M, Lq, B, width], and the penalty on missing modalities."""
        encoders, missing, head = members(self, "encoders", "missing", "head")
        refuse_per_sample_gradients(self, exempt=head)
        check_modalities("inputs", inputs, self.modalities)
        _check_inputs(tuple(inputs.items()), self.static)
        like = inputs[next(iter(inputs))][0]
        encodings, masks = [], []
        for name, encoder in encoders.items():
            # An absent modality still runs, on nothing, so that its weights get gradients of 0.
            given = inputs[name] if name in inputs else self._nothing(name, like)
            try:
                encodings.append(encoder(*given))  # [B, Lq or 1, width]
            except (TypeError, ValueError) as error:
                raise type(error)(f"inputs[{name!r}]: {error}") from None
            mask = torch.ones_like(given[0], dtype=torch.bool) if given[-1] is None else given[-1]
            masks.append(mask if mask.dtype == torch.bool else mask != 0)
        if is_stock(missing, MissingModalities):
            return missing.stack(encodings, masks, self.num_queries)
        return missing(by_time(encodings, self.num_queries), presence(masks)[:, None])

    def _nothing(self, name: str, like: Tensor) -> Sequence[Any]:
        batch, channels = like.shape[0], self.modalities[name]
        like = like.new_empty(0, dtype=dtype_of(self.encoders[name]))
        if name in self.static:
            return like.new_zeros(batch, channels), like.new_zeros(batch, dtype=torch.bool)
        return like.new_zeros(batch, 0, channels), like.new_zeros(batch, 0), None


@once_per_signature
def _check_inputs(inputs: tuple[tuple[str, Sequence[Any]], ...], static: tuple[str, ...]) -> None:
    for name, given in inputs:
        _check_fields(name, given, name in static)
    first, batch = inputs[0][0], inputs[0][1][0].shape[0]
    for name, given in inputs:
        check_same(
            "batch size", f"inputs[{name!r}]", given[0].shape[0], f"inputs[{first!r}]", batch
        )


def _check_fields(name: str, given: object, static: bool) -> None:
    fields = "(values [B, C], mask)" if static else "(values [B, Lk, C], times [B, Lk], mask)"
    if not isinstance(given, tuple | list):
        raise TypeError(f"inputs[{name!r}] must be {fields}, got {type(given).__name__}")
    if len(given) != (2 if static else 3):
        raise ValueError(f"inputs[{name!r}] must be {fields}, got {len(given)} items")
    if not isinstance(given[0], Tensor) or given[0].ndim == 0:
        raise TypeError(f"inputs[{name!r}] must be {fields}, got values {given[0]!r:.40}")
