"""Launches. Each function fills the outputs of the operator of its name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.gpu import backward, balance, forward, linear, select, tiles
from fusemoe_kernels.ops.gate.gpu.kinds import Kind, kind_named
from fusemoe_kernels.runtime.triton_launch import card, ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_parts import add_parts

_LONGEST_PART = 4096  # tokens in one program's float32 sums, which tensor cores truncate
_ONE_PROGRAM_LOGITS = 2**16  # up to here, a second launch costs more than one program's time


def _strides(rows: Tensor) -> tuple[int, ...]:
    """The strides of [G, n, D]. That of an axis of size 1 must not cause a compile."""
    *routers, stride, step = rows.stride()
    return routers[0] if routers and len(rows) > 1 else 0, stride, step


def _rule_constants(
    experts: int, k: int, sigmoid: bool, renormalize: bool, expert_groups: int, top_groups: int
) -> dict[str, Any]:
    return {
        "K": k,
        "SIGMOID": sigmoid,
        "RENORMALIZE": renormalize,
        "GROUP_SIZE": experts // expert_groups if expert_groups > 1 else None,
        "TOP_GROUPS": top_groups,
    }


def _selection_columns(experts: int, expert_groups: int) -> int:
    """The choice pads each group of experts to a power of two."""
    return experts if expert_groups == 1 else expert_groups * tile_size(experts // expert_groups, 1)


def _bias_tokens(logits: Tensor, selection_bias: Tensor | None) -> int:
    return 0 if selection_bias is None else logits.numel() // max(selection_bias.numel(), 1)


def gate_forward(
    x: Tensor,
    centroids: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    selection_bias: Tensor | None,
    kind: str,
    temperature: float,
    k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    expert_groups: int,
    top_groups: int,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
) -> None:
    routers, (tokens, width), experts = tiles.routers(x), x.shape[-2:], centroids.shape[-2]
    gate = kind_named(kind)
    tile = tiles.forward_tile(x, centroids, gate.term)
    programs = routers * ceil_div(tokens, tile.tokens) * ceil_div(experts, tile.experts)
    if programs == 0:
        return
    split_width = tiles.split_width(x, centroids, gate.term, programs)
    splits, rows = max(1, ceil_div(width, split_width)), routers * tokens
    columns = _selection_columns(experts, expert_groups)
    fused = splits == 1 and experts == columns <= tile.experts
    partials = None if fused else logits.new_empty(splits, rows, experts)
    selection = select.Selection(
        noise, selection_bias, weights, indices, logits, _bias_tokens(logits, selection_bias),
        experts, temperature, scale,
    )  # fmt: skip
    rule = _rule_constants(experts, k, sigmoid, renormalize, expert_groups, top_groups)
    launch(
        forward.gate_kernel,
        programs * splits,
        *(x, centroids, token_mask, *selection, partials, *_strides(x), *_strides(centroids)),
        *(routers, tokens, splits, split_width, width),
        TERM=gate.term,
        LOGIT=gate.logit,
        **rule,
        EXPANDED=tiles.uses_tensor_cores(x, centroids, gate.term),
        **tile.constants(),
    )
    if fused:
        return
    # With many splits of few tokens, a program takes one token and many splits at a time.
    by_token = splits > 4 and rows <= 8 * card(x.device).processors
    row_tile = tiles.row_tile(columns, 1) if by_token else tiles.selection_tile(columns)
    at_once = max(1, 1024 // row_tile["BE"]) if by_token else min(splits - 1, 1)
    launch(
        select.select_kernel,
        ceil_div(rows, row_tile["BT"]),
        *(partials, token_mask, *selection, rows, splits),
        LOGIT=gate.logit,
        **rule,
        **row_tile,
        BS=at_once,
    )


def gate_backward(
    x: Tensor,
    centroids: Tensor,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    weights_grad: Tensor | None,
    logits_grad: Tensor | None,
    kind: str,
    temperature: float,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    masked: bool,
    wants_x: bool,
    wants_centroids: bool,
    transposed: bool,
    x_grad: Tensor,
    centroids_grad: Tensor,
) -> None:
    experts, width = centroids.shape[-2:]
    if centroids.numel() == 0:
        return
    if weights_grad is None or (renormalize and not sigmoid):
        noise = None  # which is not read, and must not cause a compile
    gate = kind_named(kind)
    problem = _Gradients(
        x,
        centroids,
        select.Saved(weights, indices, logits, noise, weights_grad, logits_grad, experts, scale),
        gate,
        temperature,
        sigmoid,
        renormalize,
        masked,
        x_grad if wants_x else None,
        centroids_grad if wants_centroids else None,
        (1, experts) if transposed else (width, 1),
    )
    if tiles.stores_factors(centroids, gate.term):
        _linear_backward(problem)
    else:
        _fused_backward(problem)


class _Gradients(NamedTuple):
    """The arguments of `gate_backward`. A gradient that is not wanted is None."""

    x: Tensor
    centroids: Tensor
    saved: select.Saved
    gate: Kind
    temperature: float
    sigmoid: bool
    renormalize: bool
    masked: bool
    x_grad: Tensor | None
    centroids_grad: Tensor | None
    centroids_grad_strides: tuple[int, int]


def _fused_backward(p: _Gradients) -> None:
    x, centroids, saved = p.x, p.centroids, p.saved
    routers, (tokens, width), k = tiles.routers(x), x.shape[-2:], saved.indices.shape[-1]
    tile = tiles.backward_tile(x, centroids, p.gate.term)
    panels = ceil_div(saved.experts, tile.experts)
    column_tiles = routers * ceil_div(width, tile.columns)
    sparse = saved.logits_grad is None and (p.sigmoid or p.renormalize) and k < tile.experts
    if saved.weights_grad is not None and saved.experts > tiles.FEW_EXPERTS:
        # Once for all tiles of columns, and for all panels, of which none sees all the logits.
        whole = saved.logits.new_empty(*saved.logits.shape)
        select_backward(
            saved.weights, saved.indices, saved.logits, saved.noise, saved.weights_grad,
            saved.logits_grad, p.sigmoid, p.renormalize, saved.scale, whole,
        )  # fmt: skip
        saved = saved._replace(noise=None, weights_grad=None, logits_grad=whole)

    def run(x_grad: Tensor | None, partials: Tensor | None, parts: int, part_tokens: int) -> None:
        launch(
            backward.gradients_kernel,
            parts * column_tiles * (1 if partials is None else panels),
            *(x, centroids, *saved, x_grad, partials, *_strides(x), *_strides(centroids)),
            *(*p.centroids_grad_strides, routers, tokens, part_tokens, width, p.temperature),
            TERM=p.gate.term,
            FACTOR=p.gate.factor,
            INVERSE=p.gate.inverse,
            K=k,
            SIGMOID=p.sigmoid,
            RENORMALIZE=p.renormalize,
            MASKED=p.masked,
            SPARSE=sparse,
            PANELS=panels if partials is None else 1,
            STAGES=tile.stages,
            **tile.constants(),
        )

    together = p.centroids_grad is not None and panels == 1
    if p.x_grad is not None and not together:
        run(p.x_grad, None, ceil_div(tokens, tile.tokens), tile.tokens)
    if p.centroids_grad is not None:
        fill = functools.partial(run, p.x_grad if together else None)
        _sum_over_tokens(fill, p.centroids_grad, tokens, tile, column_tiles * panels)


def _linear_backward(p: _Gradients) -> None:
    x, centroids, saved = p.x, p.centroids, p.saved
    routers, (tokens, width), experts = tiles.routers(x), x.shape[-2:], saved.experts
    pieces, padded = 3 if x.dtype == torch.float32 else 2, ceil_div(experts, 16) * 16
    factors = x.new_empty(routers * tokens, pieces, padded, dtype=torch.bfloat16)
    layout = {"K": saved.indices.shape[-1], "PIECES": pieces, "PADDED": padded}
    row_tile = tiles.row_tile(experts, 512)
    launch(
        linear.factors_kernel,
        ceil_div(routers * tokens, row_tile["BT"]),
        *(*saved, factors, routers * tokens, p.temperature),
        FACTOR=p.gate.factor,
        SIGMOID=p.sigmoid,
        RENORMALIZE=p.renormalize,
        **layout,
        **row_tile,
    )
    indices = saved.indices if p.masked else None
    x_tile, tile = tiles.linear_tiles(x, centroids)
    if p.x_grad is not None:
        launch(
            linear.x_grad_kernel,
            routers * ceil_div(tokens, x_tile.tokens) * ceil_div(width, x_tile.columns),
            *(factors, indices, centroids, p.x_grad, *_strides(centroids), tokens, experts, width),
            **layout,
            **x_tile.constants(),
        )
    programs = routers * ceil_div(experts, tile.experts) * ceil_div(width, tile.columns)

    def fill(partials: Tensor, parts: int, part_tokens: int) -> None:
        launch(
            linear.centroids_grad_kernel,
            parts * programs,
            *(factors, indices, x, partials, *_strides(x), *p.centroids_grad_strides),
            *(routers, tokens, part_tokens, experts, width),
            **layout,
            **tile.constants(),
        )

    if p.centroids_grad is not None:
        _sum_over_tokens(fill, p.centroids_grad, tokens, tile, programs)


def _sum_over_tokens(
    fill: Callable[[Tensor, int, int], None],
    total: Tensor,
    tokens: int,
    tile: tiles.Tile,
    programs: int,
) -> None:
    """Cut the tokens into enough parts to occupy the card, where each part takes `programs`.

    `fill(partials, parts, part_tokens)` writes each part's term of the total.
    """
    wanted = ceil_div(tile.resident * card(total.device).processors, programs)
    blocks = max(1, ceil_div(tokens, tile.tokens * wanted))
    part_tokens = min(max(blocks * tile.tokens, 32), _LONGEST_PART)
    parts = max(1, ceil_div(tokens, part_tokens))
    partials = total if parts == 1 else total.new_empty(parts, total.numel(), dtype=torch.float32)
    fill(partials, parts, part_tokens)
    if parts > 1:
        add_parts(partials, total)


def select_forward(
    given: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    selection_bias: Tensor | None,
    k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    expert_groups: int,
    top_groups: int,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
) -> None:
    tokens, experts = given.shape
    tile = tiles.selection_tile(_selection_columns(experts, expert_groups))
    selection = select.Selection(
        noise, selection_bias, weights, indices, logits, _bias_tokens(logits, selection_bias),
        experts, 1.0, scale,
    )  # fmt: skip
    launch(
        select.select_kernel,
        ceil_div(tokens, tile["BT"]),
        *(given, token_mask, *selection, tokens, 1),
        LOGIT=kind_named("softmax").logit,
        **_rule_constants(experts, k, sigmoid, renormalize, expert_groups, top_groups),
        BS=0,
        **tile,
    )


def select_backward(
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    weights_grad: Tensor | None,
    logits_grad: Tensor | None,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    grad: Tensor,
) -> None:
    experts = logits.shape[-1]
    tokens, tile = logits.numel() // experts, tiles.row_tile(experts, 512)
    launch(
        select.select_backward_kernel,
        ceil_div(tokens, tile["BT"]),
        *(weights, indices, logits, noise, weights_grad, logits_grad, experts, scale),
        *(grad, tokens),
        K=indices.shape[-1],
        SIGMOID=sigmoid,
        RENORMALIZE=renormalize,
        **tile,
    )


def balance_forward(
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    noise_scale: Tensor | None,
    loss: int,
    groups: int,
    coef: float,
    total: Tensor,
    slopes: Tensor,
) -> None:
    """Programs could only meet in one launch through a zeroed counter, which is a launch too."""
    tokens, experts = len(logits) // groups, logits.shape[1]
    alone = logits.numel() <= _ONE_PROGRAM_LOGITS and groups <= 16
    tile = tiles.row_tile(experts, 4096 if alone else 1024)
    wanted = 1 if alone else ceil_div(2 * card(logits.device).processors, groups)
    part_tokens = max(1, ceil_div(tokens, wanted * tile["BT"])) * tile["BT"]
    parts = max(1, ceil_div(tokens, part_tokens))
    partials = total.new_empty((groups, parts, 2 * experts + 1), dtype=torch.float64)
    options = {"LOSS": loss, "K": indices.shape[1]}
    launch(
        balance.sums_kernel,
        1 if alone else groups * parts,
        *(weights, indices, logits, noise, noise_scale, partials),
        *((total, slopes) if alone else (None, None)),
        *(groups, tokens, parts, part_tokens, experts, coef),
        **options,
        **tile,
        stages=1,
        sanitize_overflow=False,  # the kernel's one assertion would bring these checks with it
    )
    if not alone:
        launch(
            balance.finish_kernel,
            1,
            *(partials, total, slopes, groups, parts, experts, coef),
            **options,
            BP=tile["BT"],
            BE=tile["BE"],
            warps=tile["warps"],
            stages=1,
        )


def balance_backward(
    grad: Tensor,
    slopes: Tensor,
    indices: Tensor,
    logits: Tensor,
    noise: Tensor | None,
    noise_scale: Tensor | None,
    loss: int,
    weights_grad: Tensor,
    logits_grad: Tensor,
    noise_grad: Tensor,
    scale_grad: Tensor,
) -> None:
    groups, _, experts = slopes.shape
    tokens, k, tile = len(logits) // groups, indices.shape[1], tiles.row_tile(experts, 512)
    launch(
        balance.balance_backward_kernel,
        groups * ceil_div(tokens, tile["BT"]),
        *(grad, slopes, indices, logits, noise, noise_scale),
        *(weights_grad, logits_grad, noise_grad, scale_grad, tokens, experts),
        LOSS=loss,
        K=k,
        BK=tile_size(k, 1),
        **tile,
    )
