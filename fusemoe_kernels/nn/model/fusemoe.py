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
from fusemoe_kernels.nn.model.blocks import FusionBlock
from fusemoe_kernels.nn.model.encoders import StaticEncoder, depend_on, run_own_encoder
from fusemoe_kernels.nn.model.missing import MissingModalities
from fusemoe_kernels.nn.model.mixers import AttentionMixer, LinearMixer
from fusemoe_kernels.nn.model.tokens import POOLINGS, pool_tokens, presence, stack_tokens
from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.nn.moe.balance import Balance
from fusemoe_kernels.nn.moe.multimodal import MultimodalMoE
from fusemoe_kernels.nn.moe.parts import GateArgument
from fusemoe_kernels.nn.moe.planning import Routing
from fusemoe_kernels.nn.names import KEY, SavesNames
from fusemoe_kernels.nn.weights import Device, dtype_of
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
DEFAULT_QUERIES = 48


class FuseMoE(SavesNames):
    """A model of irregular, incomplete modalities (Han et al., 2024).

    1. Each modality is encoded as `num_queries` tokens: a series by a `MultiTimeAttention`, and a
       static one by a linear map of its known values and its mask.
    2. A learned embedding replaces a modality that a sample lacks.
    3. Each of `depth` blocks has two residual steps, each after a LayerNorm: a mixer over time,
       then a `MultimodalMoE`.
    4. A linear head reads each modality's pooled tokens.

    Args:
        modalities: For each name, its number of channels C, or your own encoder. That is a module
            called as `encoder(values [B, Lk, ...], times [B, Lk], mask)`, or as
            `encoder(values [B, ...])` for a static modality such as an image. It returns
            [B, width] or [B, num_queries, width]. It gets 0 for whatever is masked. A sample that
            lacks the modality comes as observed zeros, and its result, which must be finite, is
            discarded.
        num_outputs: The number of classes, labels or regression targets.
        static: The names of the modalities without times.
        width: The size of a token.
        depth: The number of blocks.
        mixer: `"cross"` is a learned linear map over the tokens of all modalities. `"time"` is
            the same within each modality, so that they meet only in the head. `"attention"` is
            self-attention over all tokens, with `num_heads` heads.
        pooling: `"mean"`, `"last"` or `"max"` over time, or several joined by `"+"`.
        dropout: The probability after each mixer, inside the experts and before the head.
        checkpoint: Recompute each block in the backward pass, to save memory.
        embed_time: As in `MultiTimeAttention`.
        num_heads: As in `MultiTimeAttention`.
        num_queries: The tokens of each modality, evenly spaced over `time_range`. None is 48, or 1
            if every modality is static. Such a static model takes the number of a state dict that
            it loads.
        time_range: As in `MultiTimeAttention`.
        counts: As in `MultiTimeAttention`.
        attention_dropout: The `dropout` of `MultiTimeAttention`.
        modality_dropout: In training, the probability of treating a present modality as missing.
            Set it to about 0.2 if a modality can be missing in use but seldom is in your data.
        missing_penalty: The `penalty` of `MissingModalities`.
        hidden: The experts' hidden size. None is twice the width.
        num_experts: As in `MoE`, for each block.
        top_k: As in `MoE`.
        router: As in `MultimodalMoE`.
        gate: As in `MoE`. A module is shared by all blocks.
        temperature: As in `MoE`.
        normalize: As in `MoE`.
        score: As in `MoE`.
        scale: As in `MoE`.
        bias_rate: As in `MoE`.
        expert_groups: As in `MoE`.
        top_groups: As in `MoE`.
        noisy: As in `MoE`.
        explore: As in `MoE`.
        experts: As in `MoE`. A module is shared by all blocks.
        shared_experts: As in `MoE`. A module is shared by all blocks.
        shared_gate: As in `MoE`.
        activation: As in `MoE`.
        bias: As in `MoE`.
        capacity_factor: As in `MoE`.
        overflow: As in `MoE`.
        priority: As in `MoE`.
        min_share: As in `MoE`.
        balance: As in `MoE`.
        balance_coef: As in `MoE`.
        device: Where the parameters are made. Your own modules stay where they are.
        dtype: Their dtype.

    Attributes:
        num_features: The width of what `encode` returns.
    """

    @python_arguments
    def __init__(
        self,
        modalities: Mapping[str, int | nn.Module],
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
        num_queries: int | None = None,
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
        self.static = tuple(static)
        self.modalities = {  # the channels, or None for an encoder of the user's
            name: None if isinstance(own, nn.Module) else own for name, own in modalities.items()
        }
        for name in self.static:
            check_choice("static", name, names)
        for name, channels in modalities.items():
            if not isinstance(channels, nn.Module):
                check_int(f"modalities[{name!r}]", channels, 1)
        check_int("num_outputs", num_outputs, 1)
        check_int("width", width, 1)
        check_int("depth", depth, 0)
        self._follows_saved_queries = num_queries is None and set(self.static) == set(names)
        if num_queries is None:
            num_queries = 1 if self._follows_saved_queries else DEFAULT_QUERIES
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
            if isinstance(channels := modalities[name], nn.Module):
                return channels
            if name in self.static:
                return StaticEncoder(channels, width, **placement)
            return MultiTimeAttention(
                channels,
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
        """Predict for a batch.

        Args:
            inputs: `{name: (values [B, Lk, C], times [B, Lk], mask)}`, with `(values [B, C], mask)`
                for a static modality. Each series has its own Lk, which may be 0. A mask is
                non-zero for what was observed. It has the shape of the values, or covers whole
                steps or static samples, or is None. A modality is missing for a sample whose mask
                is all False, and for the whole batch if its name is left out.
            routing: The result of `decide`, to skip the gates and plans.

        Returns:
            The raw outputs [B, num_outputs], and the auxiliary loss to add to yours.
        """
        features, aux_loss = self.encode(inputs, routing=routing)
        dropout, head = members(self, "dropout", "head")
        return head(dropout(features)), aux_loss

    def encode(
        self, inputs: Inputs, *, routing: Sequence[Routing] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Everything but the head.

        Args:
            inputs: As in `forward`.
            routing: As in `forward`.

        Returns:
            The pooled features [B, num_features], and the auxiliary loss.
        """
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
        """Choose the experts once, for a stream of similar batches.

        Args:
            inputs: As in `forward`.

        Returns:
            Each block's routing. Calls given it as `routing=` skip all gates and plans.
        """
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
        if self._follows_saved_queries:  # the blocks load after this
            for i, block in enumerate(self.blocks):
                mixer = cast(LinearMixer | AttentionMixer, block.mixer)
                if tokens := mixer.resize_like(state, f"{prefix}blocks.{i}.mixer."):
                    self.num_queries = tokens // len(self.modalities)

    def _tokens(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """What the first block gets, [M, Lq, B, width], and the penalty on missing modalities."""
        encoders, missing, head = members(self, "encoders", "missing", "head")
        refuse_per_sample_gradients(self, exempt=head)
        check_modalities("inputs", inputs, self.modalities)
        _check_inputs(tuple(inputs.items()), self.static)
        like = inputs[next(iter(inputs))][0]
        encodings, masks = [], []
        for name, encoder in encoders.items():
            try:
                encoding, mask = self._encode_one(name, encoder, inputs.get(name), like)
            except (TypeError, ValueError) as error:
                if type(error) not in (TypeError, ValueError):  # from the user's encoder
                    raise
                raise type(error)(f"inputs[{name!r}]: {error}") from error
            encodings.append(encoding)
            masks.append(mask)
        x, present = stack_tokens(encodings, self.num_queries), presence(masks)
        if is_stock(missing, MissingModalities):
            return missing.fill_tokens(x, present)
        return missing(x, present[:, None])

    def _encode_one(
        self, name: str, encoder: nn.Module, given: Sequence[Any] | None, like: Tensor
    ) -> tuple[Tensor, Tensor]:
        """One modality's tokens [B, Lq or 1, width], and its boolean mask [B, ...].

        `like` is any modality's values, for the batch size and the device.
        """
        channels = self.modalities[name]
        if given is None or (channels is None and given[0].numel() == 0):
            return self._encode_nothing(name, encoder, like)
        if channels is None:
            encoding = run_own_encoder(encoder, given, self.num_queries, self.width)
        else:
            encoding = encoder(*given)
        values, mask = given[0], given[-1]
        if mask is None:
            mask = values.new_ones(values.shape[: len(given) - 1], dtype=torch.bool)
        return encoding, mask if mask.dtype == torch.bool else mask != 0

    def _encode_nothing(self, name: str, encoder: nn.Module, like: Tensor) -> tuple[Tensor, Tensor]:
        """The same for a modality that the whole batch lacks. Its weights get gradients of 0."""
        batch, channels = like.shape[0], self.modalities[name]
        absent = like.new_zeros(batch, dtype=torch.bool)
        if channels is None:
            zero = like.new_zeros((), dtype=dtype_of(self.missing))
            return depend_on(zero, encoder).expand(batch, 1, self.width), absent
        like = like.new_empty(0, dtype=dtype_of(encoder))
        if name in self.static:
            return encoder(like.new_zeros(batch, channels), absent), absent
        return encoder(like.new_zeros(batch, 0, channels), like.new_zeros(batch, 0), None), absent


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
