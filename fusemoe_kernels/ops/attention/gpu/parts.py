"""The gradients of query and key: float32 parts that programs write, and their ordered sum.

query_parts [key splits * channel tiles, B, H, Lq, D]
key_parts   [query splits * channel tiles, B, H, Lk, D]
value_parts [query splits * H, B, Lk, C], which start at 0

A backward program takes every so-manyth tile of one head's queries, and within each, every
so-manyth tile of its keys. No two programs of a launch write the same row of a part.
"""

import triton
import triton.language as tl

from fusemoe_kernels.ops.attention.gpu.buffers import VARYING, padded, rows_at, summary_of, unravel
from fusemoe_kernels.runtime.triton_math import store

ELEMENTS = tl.constexpr(2048)  # that one program of the sum reads at a time


@triton.jit
def part_of(
    parts: tl.tensor,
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
    start: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    x: tl.tensor,
    adds: tl.tensor,
    width: tl.tensor,
) -> None:
    """Store the tile x in a part, or add it to what is there."""
    to = start + rows[:, None].to(tl.int64) * width + columns[None, :]
    inside = wanted[:, None] & (columns < width)[None, :]
    if adds:
        x += tl.load(to, inside, 0.0)
    tl.store(to, x, inside)


@triton.jit(do_not_specialize=[*VARYING, "query_terms", "key_terms", "query_programs"])
def sum_parts_kernel(
    query_parts: tl.tensor,
    key_parts: tl.tensor,
    query_grad: tl.tensor,  # [B or 1, H, Lq, D]
    key_grad: tl.tensor,  # [B or 1, H, Lk, D]
    summary: tl.tensor,
    query_head: tl.tensor,  # the gradients' strides, in rows
    query_row: tl.tensor,
    key_head: tl.tensor,
    key_row: tl.tensor,
    query_terms: tl.tensor,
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
    QUERY_ROWS: tl.constexpr,
    KEY_ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """The first programs sum the queries' parts, and the others the keys'."""
    job, sizes = tl.program_id(0), (batch, heads, padded(channels))
    if job < query_programs:
        where = query_head, query_row, queries, query_terms
        _sum(query_parts, query_grad, None, job, *where, *sizes, D, SHARED_QUERY, QUERY_ROWS, BD)
    else:
        job, where = job - query_programs, (key_head, key_row, keys, key_terms)
        _sum(key_parts, key_grad, summary, job, *where, *sizes, D, SHARED_KEY, KEY_ROWS, BD)


@triton.jit
def _sum(
    parts: tl.tensor,
    grad: tl.tensor,
    summary: tl.tensor,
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
    ROWS: tl.constexpr,
    BD: tl.constexpr,
) -> None:
    """ROWS rows of one head. With a `summary`, only live keys have parts, and the rest get 0.

    Each sample is one more term of a shared tensor's gradient.
    """
    TERMS: tl.constexpr = ELEMENTS // (ROWS * BD)
    rest, head_tile = unravel(job, (D + BD - 1) // BD)
    head, row_tile = unravel(rest, tl.cdiv(length, ROWS))
    b, h = unravel(head, heads)
    row, d = (
        row_tile * ROWS + tl.arange(0, ROWS)[:, None],
        head_tile * BD + tl.arange(0, BD)[None, :],
    )
    term_stride = length.to(tl.int64) * heads * (1 if SHARED else batch)
    at = (rows_at(parts, head.to(tl.int64) * length + row, 1, D) + d)[None, :, :]
    total = tl.zeros([TERMS, ROWS, BD], tl.float32)
    for first in tl.range(0, terms, TERMS, num_stages=1):
        term = first + tl.arange(0, TERMS)[:, None, None]
        wanted = (term < terms) & (row < length)[None, :, :]
        if summary is not None:
            biases, _, _, _ = summary_of(summary, term % batch if SHARED else b, length, width)
            wanted &= tl.load(biases + row[None, :, :], wanted, -1.0) == 0
        total += tl.load(rows_at(at, term, term_stride, D), wanted & (d < D)[None, :, :], 0.0)
    start = grad + (b.to(tl.int64) * heads * length + h.to(tl.int64) * head_stride) * D
    store(rows_at(start, row, row_stride, D) + d, tl.sum(total, 0), (row < length) & (d < D))
