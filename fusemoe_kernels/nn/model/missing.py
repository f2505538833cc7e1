"""Learned stand-ins for missing modalities."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusemoe_kernels.nn.checks import (
    Named,
    check_features,
    check_modalities,
    check_named,
    check_stacked,
    distinct_names,
    refuse_per_sample_gradients,
)
from fusemoe_kernels.nn.names import SavesNames
from fusemoe_kernels.nn.weights import Device, new_parameter
from fusemoe_kernels.runtime.autograd import sum_dtype
from fusemoe_kernels.runtime.checks import (
    check_int,
    check_number,
    check_same,
    check_tensor,
    python_arguments,
)
from fusemoe_kernels.runtime.plain import members, once_per_signature


class MissingModalities(SavesNames):
    """Puts a learned embedding in place of each modality that a sample lacks.

    Args:
        modalities: The M names, in the order of the embeddings.
        width: The size of an encoding, and so of an embedding.
        dropout: In training, the probability of treating a present modality as missing. A sample
            always keeps one.
        penalty: The auxiliary loss is this times the embeddings' mean squared length.
        device: Where the embeddings are made.
        dtype: Their dtype.
    """

    @python_arguments
    def __init__(
        self,
        modalities: Iterable[str],
        width: int,
        *,
        dropout: float = 0.0,
        penalty: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.modalities = distinct_names("modalities", modalities)
        check_int("width", width, 1)
        check_number("dropout", dropout, 0, 1)
        check_number("penalty", penalty, 0)
        self.width, self.dropout, self.penalty = width, dropout, penalty
        self.embeddings = new_parameter(len(self.modalities), width, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embeddings, std=0.02)

    def stacked_names(self) -> dict[str, list[str]]:
        return {"modalities": list(self.modalities)}

    def forward(
        self, encodings: Named | Tensor, present: Named | Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """Fill in the missing modalities.

        Args:
            encodings: `{name: [B, ..., width]}`. A name left out is missing throughout, and takes
                the shape of the first modality that came. Modalities of one shape may come stacked
                as [M, ..., width]. A missing sample's encoding may hold NaN.
            present: `{name: [B]}`, non-zero for the samples that have the modality. A name left
                out is there throughout. With stacked encodings, a tensor that broadcasts to
                [M, ...].

        Returns:
            Every modality's encoding, as a dict or stacked as they came, and the auxiliary loss.
        """
        refuse_per_sample_gradients(self)
        kept = self._presence(encodings, present)
        if self.training and self.dropout > 0:
            kept = self._drop(kept)
        aux_loss = self._loss()
        if isinstance(encodings, Tensor):
            embeddings = self.embeddings.view(-1, *[1] * (encodings.ndim - 2), self.width)
            return _fill(encodings, kept, embeddings), aux_loss
        first, filled = self._first(encodings), {}
        for name, own, embedding in zip(
            self.modalities, kept.unbind(), self.embeddings.unbind(), strict=True
        ):
            filled[name] = _fill(encodings.get(name, first.detach()), own, embedding)
        return filled, aux_loss

    def fill_tokens(self, x: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` for checked tokens that are all finite, as `FuseMoE`'s are.

        Args:
            x: The tokens [M, Lq, B, width].
            present: Boolean, [M, B].
        """
        if self.training and self.dropout > 0:
            present = self._drop(present)
        (embeddings,), (modalities, _, batch, width) = members(self, "embeddings"), x.shape
        check_features("embeddings", embeddings, width)  # refuses a freed storage too
        stand_ins = embeddings.view(modalities, 1, 1, width).to(x.dtype)
        weights = present.view(modalities, 1, batch, 1).to(x.dtype)
        # Exact for weights of 0 and 1, and on a CPU twice as fast as `where`.
        return stand_ins.lerp(x, weights), self._loss()

    @torch.no_grad()
    def init_from_data(
        self, encodings: Named | Tensor, present: Named | Tensor | None = None
    ) -> None:
        """Set each embedding to the mean of that modality's present encodings, if it has any.

        Args:
            encodings: As in `forward`.
            present: As in `forward`.
        """
        kept = self._presence(encodings, present)
        if isinstance(encodings, Tensor):
            kept = kept.expand(encodings.shape[:-1])
            encodings = dict(zip(self.modalities, encodings, strict=True))
        for name, embedding, own in zip(self.modalities, self.embeddings, kept, strict=True):
            if name in encodings and (x := encodings[name][own]).numel() > 0:
                embedding.copy_(x.reshape(-1, self.width).mean(0, dtype=sum_dtype(x)))

    def extra_repr(self) -> str:
        options = f"dropout={self.dropout}, penalty={self.penalty}"
        return f"{list(self.modalities)}, width={self.width}, {options}"

    def _loss(self) -> Tensor:
        (embeddings,) = members(self, "embeddings")
        dtype = sum_dtype(embeddings)
        if self.penalty == 0:
            return embeddings.new_zeros((), dtype=dtype)
        return embeddings.to(dtype).square().sum() * (self.penalty / len(self.modalities))

    def _first(self, encodings: Named) -> Tensor:
        return [encodings[name] for name in self.modalities if name in encodings][0]  # noqa: RUF015

    def _presence(self, encodings: Named | Tensor, present: Any) -> Tensor:
        """Which modality each sample has: [M, B], or for stacked encodings [M, ...]."""
        check_features("embeddings", self.embeddings, self.width)
        if isinstance(encodings, Tensor):
            check_stacked("encodings", encodings, len(self.modalities), self.width)
            _check_stacked_present(present, encodings)
            return present.bool()
        present = {} if present is None else present
        check_modalities("encodings", encodings, self.modalities)
        check_named("present", present, self.modalities)
        for name, x in encodings.items():
            check_tensor(f"encodings[{name!r}]", x, "B, ..., width")
            check_features(f"encodings[{name!r}]", x, self.width)
        first = self._first(encodings)
        batch, rows = first.shape[0], []
        for name in self.modalities:
            if name in encodings:
                own = encodings[name].shape[0]
                check_same("batch size", f"encodings[{name!r}]", own, "the others", batch)
            if name in encodings and name in present:
                _check_present(f"present[{name!r}]", present[name], batch)
                rows.append(present[name].bool())
            else:
                rows.append(first.new_full((batch,), name in encodings, dtype=torch.bool))
        return torch.stack(rows)

    def _drop(self, present: Tensor) -> Tensor:
        lots = torch.rand(present.shape, device=present.device).masked_fill(~present, -1)
        # The highest lot survives whenever any does, so this only matters if all were dropped.
        return present & ((lots >= self.dropout) | (lots == lots.amax(0)))


def _fill(x: Tensor, present: Tensor, embedding: Tensor) -> Tensor:
    """`present` runs along the leading axes of x."""
    present = present[(...,) + (None,) * (x.ndim - present.ndim)]
    return torch.where(present, x, embedding.to(x.dtype))


@once_per_signature
def _check_present(name: str, present: Tensor, batch: int) -> None:
    check_tensor(name, present, "B", None)
    check_same("batch size", name, present.shape[0], "encodings", batch)


@once_per_signature
def _check_stacked_present(present: Tensor, encodings: Tensor) -> None:
    check_tensor("present", present, "M, ...", None)
    found, leading = present.shape, encodings.shape[:-1]
    if (len(found), found[0]) != (len(leading), leading[0]) or not all(
        [own == full or own == 1 for own, full in zip(found, leading, strict=True)]
    ):
        raise ValueError(
            f"present must have the shape {list(leading)} of encodings, with 1 for any axis "
            f"but the first that it is constant along; got {list(found)}"
        )
