"""The gradients of query and key: the parts that programs write, and their sum in a fixed order.

query_parts [key splits * channel tiles, B, H, Lq, D]
key_parts   [query splits * channel tiles, B, H, Lk, D], of which only the live keys' rows count
value_parts [query splits * H, B, Lk, C], which start at 0

With n splits, split s takes tiles s, s + n, s + 2n and so on, which shares out the padding evenly.
No two programs of a launch write the same row of a part, so there are no atomics.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import VARYING, padded, rows_at, summary_of, unravel
from fusemoe_kernels.runtime.triton_math import store


@triton.jit
def part_of(
    parts: tl.tensor,  # [parts, B * H, length, D]
    part: tl.tensor,
    head: tl.tensor,  # b * H + h
    all_heads: tl.tensor,  # B * H
    length: tl.tensor,
    D: tl.constexpr,
) -> tl.tensor:
    """A pointer to one head's rows [length, D] in one part."""
    return parts + (part.to(tl.int64) * all_heads + head) * length * D


@triton.jit
def write_rows(
    start: tl.tensor,  # [any number of rows, width]
    rows: tl.tensor,  # [M]
    wanted: tl.tensor,  # [M]
    columns: tl.tensor,  # [N]
    x: tl.tensor,  # [M, N]
    adds: tl.tensor,
    width: tl.tensor,
) -> None:
    """Store the tile x in a part, or add it to what is there."""
    to = start + rows[:, None].to(tl.int64) * width + columns[None, :]
    inside = wanted[:, None] & (columns < width)[None, :]
    if adds:
        x += tl.load(to, inside, 0.0).to(tl.float32)
    store(to, x, inside)


@triton.jit(do_not_specialize=[*VARYING, "query_terms", "key_terms", "query_programs"])
def sum_parts_kernel(
    query_parts: tl.tensor,  # [parts, B, H, Lq, D]
    key_parts: tl.tensor,  # [parts, B, H, Lk, D]
    summary: tl.tensor,  # [B, ...]
    query_grad: tl.tensor,  # [B or 1, H, Lq, D]
    key_grad: tl.tensor,  # [B or 1, H, Lk, D]
    query_head_stride: tl.tensor,  # the gradients' strides, in rows of D
    query_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    query_terms: tl.tensor,  # of each sum: the parts, times B if the samples share the tensor
    key_terms: tl.tensor,
    query_programs: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    channels: tl.tensor,
    D: tl.constexpr,
    SHARED_QUERY: tl.constexpr,
    SHARED_KEY: tl.constexpr,
    ELEMENTS: tl.constexpr,  # that a program reads at a time: some terms of its rows and BD columns
    QUERY_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """The first programs sum the queries' parts, and the others the keys'."""
    job, width = tl.program_id(0), padded(channels)
    if job < query_programs:
        _sum(
            query_parts, query_grad, None, job, query_head_stride, query_row_stride, queries,
            query_terms, batch, heads, width, D, SHARED_QUERY, ELEMENTS, QUERY_ROWS, BD,
        )  # fmt: skip
    else:
        _sum(
            key_parts, key_grad, summary, job - query_programs, key_head_stride, key_row_stride,
            keys, key_terms, batch, heads, width, D, SHARED_KEY, ELEMENTS, KEY_ROWS, BD,
        )  # fmt: skip


@triton.jit
def _sum(
    parts: tl.tensor,  # [parts, B, H, length, D]
    grad: tl.tensor,  # [B or 1, H, length, D]
    summary: tl.tensor,  # [B, ...], or None
    job: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    length: tl.tensor,
    terms: tl.tensor,
    batch: tl.tensor,
    heads: tl.tensor,
    width: tl.tensor,
    D: tl.constexpr,
    SHARED: tl.constexpr,
    ELEMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """ROWS rows of one head. With a `summary`, only live keys have parts, and the rest get 0."""
    TERMS: tl.constexpr = ELEMENTS // (ROWS * BD)
    rest, head_tile = unravel(job, (D + BD - 1) // BD)
    head, row_tile = unravel(rest, tl.cdiv(length, ROWS))
    b, h = unravel(head, heads)
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    d = head_tile * BD + tl.arange(0, BD)[None, :]
    term_stride = length.to(tl.int64) * heads * (1 if SHARED else batch)
    at = (rows_at(parts, head.to(tl.int64) * length + row, 1, D) + d)[None, :, :]
    total = tl.zeros([TERMS, ROWS, BD], tl.float32)
    for first in tl.range(0, terms, TERMS, num_stages=1):
        term = first + tl.arange(0, TERMS)[:, None, None]
        wanted = (term < terms) & (row < length)[None, :, :]
        if summary is not None:
            biases, _, _, _ = summary_of(summary, term % batch if SHARED else b, length, width)
            wanted &= tl.load(biases + row[None, :, :], wanted, -1.0) == 0
        found = tl.load(rows_at(at, term, term_stride, D), wanted & (d < D)[None, :, :], 0.0)
        total += found.to(tl.float32)
    start = grad + (b.to(tl.int64) * heads * length + h.to(tl.int64) * head_stride) * D
    store(rows_at(start, row, row_stride, D) + d, tl.sum(total, 0), (row < length) & (d < D))
