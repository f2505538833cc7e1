"""The tutorial's encoders of irregular series."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusemoe_kernels.nn.modes import is_stock
from fusemoe_kernels.nn.tensors import zero_masked
from fusemoe_kernels.runtime.checks import check_int, check_same, check_tensor, python_arguments

NUM_QUERY_TIMES = 16
NUM_HEADS = 4

ModalData = Mapping[str, tuple[Tensor, Tensor, Tensor, Tensor]]


class IrregularTimeEncoder(nn.Module):
    """Ordinary attention from 16 even times on [0, 1] to the steps of a series.

    Unlike in the tutorial, padding may hold NaN, and a wholly masked sample attends to nothing and
    has finite gradients.

    Args:
        input_dim: The number of channels.
        hidden_dim: The width of the attention, a multiple of its 4 heads.
        output_dim: The width of the output.
        num_embeddings: The number of time embeddings. Each makes a query of every even time, and a
            key and a value of every step.
    """

    @python_arguments
    def __init__(
        self, input_dim: int, hidden_dim: int, output_dim: int, num_embeddings: int = 8
    ) -> None:
        super().__init__()
        check_int("input_dim", input_dim, 1)
        check_int("hidden_dim", hidden_dim, 1)
        check_int("output_dim", output_dim, 1)
        check_int("num_embeddings", num_embeddings, 1)
        if hidden_dim % NUM_HEADS:
            raise ValueError(f"hidden_dim must be a multiple of {NUM_HEADS}, got {hidden_dim}")
        self.input_dim, self.hidden_dim, self.output_dim = input_dim, hidden_dim, output_dim
        self.num_embeddings = num_embeddings
        self.time_embeddings = nn.ModuleList(
            nn.Linear(1, hidden_dim) for _ in range(num_embeddings)
        )
        self.value_proj = nn.Linear(input_dim, hidden_dim)
        self.attn = nn.MultiheadAttention(hidden_dim, NUM_HEADS, batch_first=True)
        self.output_proj = nn.Linear(hidden_dim, output_dim)

    def forward(self, values: Tensor, times: Tensor, mask: Tensor) -> Tensor:
        """Encode a batch of series.

        Args:
            values: `[B, L, input_dim]`.
            times: `[B, L, 1]`.
            mask: Non-zero at real steps, `[B, L]`.

        Returns:
            `[B, 16, output_dim]`.
        """
        check_tensor("values", values, "B, L, input_dim")
        check_tensor("times", times, "B, L, 1")
        check_tensor("mask", mask, "B, L", None)
        check_same("width", "values", values.shape[2], "the layer", self.input_dim)
        check_same("shape", "times", times.shape, "values' [B, L, 1]", (*values.shape[:2], 1))
        check_same("shape", "mask", mask.shape, "values' [B, L]", values.shape[:2])
        real = mask != 0
        values, times = (zero_masked(x, real) for x in (values, times))

        # A sample with no steps attends to its padding, and the result is then dropped.
        present = real.any(1, keepdim=True)
        visible = (real | ~present)[..., None].expand(-1, -1, self.num_embeddings).flatten(1)
        if not self._is_as_built():
            attended = torch.where(present[..., None], *self._call_parts(values, times, visible))
            return self.output_proj(attended)

        queries, keys, carried = (self._split_heads(x) for x in self._project(values, times))
        attended = F.scaled_dot_product_attention(
            queries.expand(values.shape[0], -1, -1, -1),
            keys,
            carried,
            visible[:, None, None],
            self.attn.dropout if self.attn.training else 0.0,
        )
        attended = attended.unflatten(2, (NUM_QUERY_TIMES, self.num_embeddings)).mean(3)
        attended = torch.where(present[..., None], attended.transpose(1, 2).flatten(2), 0)
        return self.output_proj(self.attn.out_proj(attended))

    def _is_as_built(self) -> bool:
        """Whether their weights may stand for `attn` and the embeddings: no adapter or hook."""
        embeddings = [is_stock(embedding, nn.Linear) for embedding in self.time_embeddings]
        return is_stock(self.attn, nn.MultiheadAttention) and all(embeddings)

    def _call_parts(self, values: Tensor, times: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
        """`attn`'s result [B, 16, H], and what that is for a sample with no steps."""
        grid = torch.linspace(0, 1, NUM_QUERY_TIMES, device=times.device, dtype=times.dtype)
        queries, embedded = (
            torch.stack([embedding(at) for embedding in self.time_embeddings], 2)
            for at in (grid[None, :, None].expand(times.shape[0], -1, -1), times)
        )
        keys = (self.value_proj(values)[:, :, None] + embedded).flatten(1, 2)
        attended, _ = self.attn(queries.flatten(1, 2), keys, keys, key_padding_mask=~visible)
        return attended.view(queries.shape).mean(2), self.attn.out_proj.bias

    def _project(self, values: Tensor, times: Tensor) -> list[Tensor]:
        """Queries [1, 16, J, H], keys and values [B, L, J, H], for J embeddings of width H.

        The projections are linear, so they are applied to each step and to each embedding, and
        not to the J times as many sums of the two.
        """
        embeddings = cast(Sequence[nn.Linear], self.time_embeddings)
        weight, bias, width = self.attn.in_proj_weight, self.attn.in_proj_bias, self.hidden_dim
        slopes = F.linear(torch.stack([e.weight[:, 0] for e in embeddings]), weight).split(width, 1)
        offsets = F.linear(torch.stack([e.bias for e in embeddings]), weight, bias).split(width, 1)
        steps = F.linear(self.value_proj(values), weight[width:])[:, :, None].split(width, 3)
        grid = torch.linspace(0, 1, NUM_QUERY_TIMES, device=times.device, dtype=times.dtype)
        times = times[..., None]
        return [
            torch.addcmul(offsets[0], grid[None, :, None, None], slopes[0]),
            torch.addcmul(steps[0] + offsets[1], times, slopes[1]),
            torch.addcmul(steps[1] + offsets[2], times, slopes[2]),
        ]

    def _split_heads(self, x: Tensor) -> Tensor:
        heads = (self.attn.num_heads, self.attn.head_dim)
        return x.flatten(1, 2).unflatten(2, heads).transpose(1, 2)


class MultimodalEncoderWithMissing(nn.Module):
    """Encodes each modality, with a learned embedding in place of an absent one.

    Args:
        modal_encoders: For each modality, a module called as `(values, times, mask)`.
        modal_dims: The width of each encoder's output.
        hidden_dim: The width that all are projected to.
    """

    @python_arguments
    def __init__(
        self,
        modal_encoders: Mapping[str, nn.Module],
        modal_dims: Mapping[str, int],
        hidden_dim: int,
    ) -> None:
        super().__init__()
        check_int("hidden_dim", hidden_dim, 1)
        _check_names("modal_dims", modal_dims, list(modal_encoders))
        self.hidden_dim = hidden_dim
        self.modal_encoders = nn.ModuleDict(modal_encoders)
        self.modal_projs = nn.ModuleDict(
            {name: nn.Linear(modal_dims[name], hidden_dim) for name in modal_encoders}
        )
        self.missing_embedding = nn.ParameterDict(
            {name: nn.Parameter(0.02 * torch.randn(1, 1, hidden_dim)) for name in modal_encoders}
        )

    def forward(self, modal_data: ModalData) -> dict[str, Tensor]:
        """Encode every modality.

        Args:
            modal_data: `{name: (values, times, mask, is_present)}`, where `is_present` is `[B]`.
                Unlike in the tutorial, an absent sample's values and times may hold NaN.

        Returns:
            `{name: [B, 16, hidden_dim]}`.
        """
        _check_names("modal_data", modal_data, list(self.modal_encoders))
        encoded = {}
        for name, encoder in self.modal_encoders.items():
            values, times, mask, is_present = modal_data[name]
            check_tensor("is_present", is_present, "B", None)
            check_same("batch size", "is_present", is_present.shape[0], "values", values.shape[0])
            present = is_present[:, None, None] != 0
            # What an absent sample holds must not reach the encoder's gradients.
            values, times = (torch.where(present, x, 0) for x in (values, times))
            found = self.modal_projs[name](encoder(values, times, mask))
            encoded[name] = torch.where(present, found, self.missing_embedding[name])
        return encoded


def _check_names(argument: str, given: Mapping[str, object], names: list[str]) -> None:
    if any(name not in given for name in names):
        raise ValueError(f"{argument} must have every modality of {names}, got {list(given)}")
