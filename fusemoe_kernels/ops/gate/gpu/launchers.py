"""Tiles and launches. Each function fills the outputs of the operator of its name."""

import torch
from torch import Tensor

from fusemoe_kernels.ops.gate.gpu import backward, balance, forward, select
from fusemoe_kernels.runtime.triton_launch import card, ceil_div, launch, tile_size
from fusemoe_kernels.runtime.triton_parts import add_parts

_SOFTMAX, _LAPLACE_L1 = select.SOFTMAX.value, select.LAPLACE_L1.value
_LONGEST_SPLIT = 1024  # columns in one float32 sum
_SHORTEST_SPLIT = 256
_LONGEST_PART = 4096  # tokens in one program's float32 sums, which tensor cores truncate
_ONE_PROGRAM_LOGITS = 2**16  # up to here, a second launch costs more than one program's time


def _strides(rows: Tensor) -> tuple[int, ...]:
    """The strides of [G, n, D]. That of an axis of size 1 must not cause a compile."""
    *groups, stride, step = rows.stride()
    return groups[0] if groups and len(rows) > 1 else 0, stride, step


def _groups(x: Tensor) -> int:
    return len(x) if x.ndim == 3 else 1


def _row_tile(experts: int, elements: int) -> dict[str, int]:
    """A tile of about this many elements that holds all experts, at up to 8 for each thread."""
    columns = tile_size(experts, 2)
    rows = max(1, elements // columns)
    return {"BT": rows, "BE": columns, "warps": max(4, rows * columns // 256)}


def _is_busy(x: Tensor) -> bool:
    """Whether large tiles, which do less work in all, still leave no processor idle."""
    return _groups(x) * x.shape[-2] >= 64 * card(x.device).processors


def _backward_tile(x: Tensor, centroids: Tensor, gate: int) -> tuple[int, int, int]:
    """Tokens, experts and columns. Each tile of columns works out its tokens' factors again."""
    narrow = torch.float32 not in (x.dtype, centroids.dtype)
    compact = x.dtype == centroids.dtype == torch.bfloat16 and gate != _LAPLACE_L1  # no tf32 copies
    panel = tile_size(centroids.shape[-2], 8 if narrow else 16, 64 if compact else 32)
    if gate == _LAPLACE_L1 or (panel == 32 and not compact) or (panel < 32 and not _is_busy(x)):
        return 32, panel, 64
    widest = 256 if compact and panel == 8 else 128
    return 16 if panel == 64 else 32, panel, tile_size(x.shape[-1], 64, widest)


def gate_forward(
    x: Tensor,
    centroids: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    k: int,
    gate: int,
    temperature: float,
    over_all: bool,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
) -> None:
    groups, (tokens, width), experts = _groups(x), x.shape[-2:], centroids.shape[-2]
    narrow = x.dtype == centroids.dtype != torch.float32  # their products are exact in float32
    expanded = gate != _LAPLACE_L1 and (narrow or experts > 16)
    busy, stages = _is_busy(x), 2
    if not expanded:
        block, panel, columns = 32, tile_size(experts, 2, 16), 128 // x.element_size()
        block *= 2 if busy and panel <= 8 else 1  # more rows share each load of a centroid
    elif not narrow:
        block, panel, columns = 32, tile_size(experts, 16, 64), 32
    else:
        panel = tile_size(experts, 8, 64)
        block, columns, stages = (64, 64, 2) if busy else (32, 128, 1)
    programs = groups * ceil_div(tokens, block) * ceil_div(experts, panel)
    if programs == 0:
        return
    # Wide rows are split so that the card has work, at the price of a second launch.
    wanted = 2 * card(x.device).processors // programs if width > _LONGEST_SPLIT else 1
    share = min(max(ceil_div(width, max(wanted, 1)), _SHORTEST_SPLIT), _LONGEST_SPLIT)
    split_width = ceil_div(share, 64) * 64
    splits = max(1, ceil_div(width, split_width))
    fused = splits == 1 and experts <= panel
    partials = None if fused else logits.new_empty(splits, groups * tokens, experts)
    choice = noise, token_mask, weights, indices, logits
    options = {"GATE": gate, "K": k, "OVER_ALL": over_all}
    launch(
        forward.gate_kernel,
        programs * splits,
        *(x, centroids, *choice, partials, *_strides(x), *_strides(centroids)),
        *(groups, tokens, splits, split_width, width, experts, temperature),
        **options,
        EXPANDED=expanded,
        BT=block,
        BE=panel,
        BD=columns,
        stages=stages,
    )
    if fused:
        return
    # Many splits come with few tokens, so a program takes one token and many splits at a time.
    tile = _row_tile(experts, 1 if splits > 4 else 512)
    at_once = max(1, 1024 // (tile["BT"] * tile["BE"])) if splits > 4 else min(splits - 1, 1)
    launch(
        select.select_kernel,
        ceil_div(groups * tokens, tile["BT"]),
        *(partials, *choice, groups * tokens, splits, experts, temperature),
        **options,
        **tile,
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
    gate: int,
    temperature: float,
    over_all: bool,
    wants_x: bool,
    wants_centroids: bool,
    transposed: bool,
    x_grad: Tensor,
    centroids_grad: Tensor,
) -> None:
    groups, (tokens, width), experts = _groups(x), x.shape[-2:], centroids.shape[-2]
    block, panel, columns = _backward_tile(x, centroids, gate)
    blocks, panels = ceil_div(tokens, block), ceil_div(experts, panel)
    tiles = groups * ceil_div(width, columns)
    if tiles == 0:
        return

    def run(x_grad: Tensor | None, partials: Tensor | None, parts: int, part_tokens: int) -> None:
        launch(
            backward.gradients_kernel,
            parts * tiles * (1 if partials is None else panels),
            *(x, centroids, weights, indices, logits, noise if over_all else None),
            *(weights_grad, logits_grad, x_grad, partials, *_strides(x), *_strides(centroids)),
            *((1, experts) if transposed else (width, 1)),
            *(groups, tokens, part_tokens, width, experts, temperature),
            GATE=gate,
            K=indices.shape[-1],
            OVER_ALL=over_all,
            PANELS=panels if partials is None else 1,
            BT=block,
            BE=panel,
            BD=columns,
            stages=1,
        )

    together = wants_x and wants_centroids and panels == 1
    if wants_x and not together:
        run(x_grad, None, blocks, block)
    if wants_centroids:
        resident = 4 if columns == 64 else 2  # programs whose registers fit one processor
        wanted = ceil_div(resident * card(x.device).processors, tiles * panels)
        part_tokens = min(max(1, ceil_div(tokens, 32 * wanted)) * 32, _LONGEST_PART)
        parts, size = max(1, ceil_div(tokens, part_tokens)), centroids.numel()
        partials = centroids_grad if parts == 1 else logits.new_empty(parts, size)
        run(x_grad if together else None, partials, parts, part_tokens)
        if parts > 1:
            add_parts(partials, centroids_grad)


def select_forward(
    scores: Tensor,
    noise: Tensor | None,
    token_mask: Tensor | None,
    k: int,
    over_all: bool,
    weights: Tensor,
    indices: Tensor,
    logits: Tensor,
) -> None:
    tokens, experts = scores.shape
    tile = _row_tile(experts, 512)
    launch(
        select.select_kernel,
        ceil_div(tokens, tile["BT"]),
        *(scores, noise, token_mask, weights, indices, logits, tokens, 1, experts, 1.0),
        GATE=_SOFTMAX,
        K=k,
        OVER_ALL=over_all,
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
    over_all: bool,
    grad: Tensor,
) -> None:
    experts = logits.shape[-1]
    tokens, tile = logits.numel() // experts, _row_tile(experts, 512)
    launch(
        select.select_backward_kernel,
        ceil_div(tokens, tile["BT"]),
        *(weights, indices, logits, noise, weights_grad, logits_grad, grad, tokens, experts),
        K=indices.shape[-1],
        OVER_ALL=over_all,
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
    tile = _row_tile(experts, 4096 if alone else 1024)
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
    *grads: Tensor,
) -> None:
    groups, _, experts = slopes.shape
    tokens, k, tile = len(logits) // groups, indices.shape[1], _row_tile(experts, 512)
    launch(
        balance.balance_backward_kernel,
        groups * ceil_div(tokens, tile["BT"]),
        *(grad, slopes, indices, logits, noise, noise_scale, *grads, tokens, experts),
        LOSS=loss,
        K=k,
        BK=tile_size(k, 1),
        **tile,
    )
