"""The core of attention, which never stores its scores. BM counts queries, BN keys, and BD a head's padded width D.

Backward is three kernels, each of which recomputes the scores and sums along its own axis: keys for the queries'
gradient, queries for the keys' and the values', and rows for the bias's. So no sum needs an atomic add.

What is read along the axis of a loop is padded to whole tiles, and needs no check of its bounds:

    bias        [heads, queries, keys], padded with zeros
    mask        [rows, keys], from `pack_mask`. `clear` counts each row's keys before the first that is masked; a tile
                of those skips the mask
    terms       [rows, heads, 3, queries], padded with zeros: `statistics`, and out · grad

`statistics` is [rows, heads, 2, queries]: the largest score, and the base-2 logarithm of the sum below it. They are
kept apart, as a score of -1e9 would swallow the logarithm.
"""

import triton
import triton.language as tl

from foldspeed.ops import reference
from foldspeed.ops.triton.kernels.pieces import LOG2_E
from foldspeed.ops.triton.views import Tokens

_MASKED = tl.constexpr(reference.MASKED)
_LEAST = tl.constexpr(-3.4028234663852886e38)  # Of float32. From -inf, a first tile of -inf would give NaN.
_INFINITY = tl.constexpr(float("inf"))
_ROWS_TOGETHER = tl.constexpr(8)

_LENGTHS = ["rows", "nq", "nk"]


@triton.jit(do_not_specialize=["mask_row", "mask_column", "nk"])
def pack_mask(
    packed: tl.tensor,
    clear: tl.tensor,
    mask: tl.tensor,
    mask_row: tl.tensor,
    mask_column: tl.tensor,
    nk: tl.tensor,
    nk_padded: tl.tensor,
    ADDITIVE: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """A mask of 0 and 1 becomes 0 for a key that counts, and otherwise what takes the place of its score."""
    row = tl.program_id(0).to(tl.int64)
    first = tl.zeros([BN], tl.int32) + nk
    for start in range(0, nk_padded, BN):
        keys = start + tl.arange(0, BN)
        values = tl.load(mask + row * mask_row + keys.to(tl.int64) * mask_column, keys < nk, 0.0)
        if not ADDITIVE:
            values = tl.where(values == 0, tl.where(keys < nk, _MASKED, -_INFINITY), 0.0)
        tl.store(packed + row * nk_padded + keys, values, keys < nk_padded)
        first = tl.minimum(first, tl.where(values == 0, nk, keys))
    tl.store(clear + row, tl.min(first))


@triton.jit
def _assigned(rows: tl.tensor, blocks: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """-> row, head, block. Programs that run together share a few rows and a few blocks, so both stay in the cache."""
    together = _ROWS_TOGETHER * blocks * HEADS
    first, place = tl.program_id(0) // together * _ROWS_TOGETHER, tl.program_id(0) % together
    count = tl.minimum(rows - first, _ROWS_TOGETHER)
    return (first + place % count).to(tl.int64), place // count // blocks, place // count % blocks


@triton.jit
def _addressed(
    x: Tokens, row: tl.tensor, head: tl.tensor, start: tl.tensor, D: tl.constexpr, B: tl.constexpr, BD: tl.constexpr
) -> tl.tensor:
    corner = x.data + (tl.cast(row, tl.int64) * x.row + tl.cast(start, tl.int64) * x.column + head * D)
    return corner + (tl.arange(0, B).to(tl.int64)[:, None] * x.column + tl.arange(0, BD)[None, :])


@triton.jit
def _load(
    x: Tokens,
    row: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    n: tl.tensor,
    D: tl.constexpr,
    B: tl.constexpr,
    BD: tl.constexpr,
    EDGE: tl.constexpr = True,
) -> tl.tensor:
    """One head of B tokens. Without EDGE, all of them exist."""
    inside = (tl.arange(0, BD) < D)[None, :]
    if EDGE:
        inside &= (start + tl.arange(0, B) < n)[:, None]
    return tl.load(_addressed(x, row, head, start, D, B, BD), inside, 0.0)


@triton.jit
def _store(
    x: Tokens, row: tl.tensor, head: tl.tensor, start: tl.tensor, n: tl.tensor, values: tl.tensor, D: tl.constexpr
) -> None:
    B: tl.constexpr = values.shape[0]
    BD: tl.constexpr = values.shape[1]
    inside = (start + tl.arange(0, B) < n)[:, None] & (tl.arange(0, BD) < D)[None, :]
    tl.store(_addressed(x, row, head, start, D, B, BD), values.to(x.data.dtype.element_ty), inside)


@triton.jit
def _load_bias(
    bias: Tokens, head: tl.tensor, down: tl.tensor, across: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tensor:
    return tl.load(_addressed(bias, head, across, down, 1, DOWN, ACROSS))


@triton.jit
def _clear_keys(clear: "tl.tensor | None", row: tl.tensor, nk: tl.tensor, BN: tl.constexpr) -> tl.tensor:
    """How many keys lie in whole tiles that need no mask."""
    if clear is not None:
        nk = tl.load(clear + row)
    return nk // BN * BN


@triton.jit
def _masked(
    scores: tl.tensor,
    mask: "tl.tensor | None",
    row: tl.tensor,
    start: tl.tensor,
    nk: tl.tensor,
    nk_padded: tl.tensor,
    ADDITIVE: tl.constexpr,
) -> tl.tuple:
    """-> the scores, and which of them take a gradient."""
    keys = start + tl.arange(0, scores.shape[1])
    live = (keys < nk)[None, :]
    instead = tl.where(live, _MASKED, -_INFINITY)
    if mask is not None:
        values = tl.load(mask + tl.cast(row, tl.int64) * nk_padded + keys)[None, :]
        if ADDITIVE:
            scores += values
            live &= ~(scores < _MASKED)
        else:
            live, instead = values == 0, values
    return tl.where(live, scores, instead), live


@triton.jit
def _load_terms(terms: tl.tensor, line: tl.tensor, start: tl.tensor, nq_padded: tl.tensor, B: tl.constexpr) -> tl.tuple:
    """`line` counts rows and heads."""
    own = terms + (3 * line * nq_padded + start) + tl.arange(0, B)
    return tl.load(own), tl.load(own + nq_padded), tl.load(own + 2 * nq_padded)


@triton.jit(do_not_specialize=_LENGTHS)
def attend(
    out: Tokens,
    statistics: "tl.tensor | None",
    q: Tokens,
    k: Tokens,
    v: Tokens,
    bias: "Tokens | None",
    clear: "tl.tensor | None",
    mask: "tl.tensor | None",
    factor: tl.tensor,
    rows: tl.tensor,
    nq: tl.tensor,
    nk: tl.tensor,
    nq_padded: tl.tensor,
    nk_padded: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    row, head, block = _assigned(rows, tl.cdiv(nq, BM), HEADS)
    queries = _load(q, row, head, block * BM, nq, D, BM, BD)
    top, total = tl.full([BM], _LEAST, tl.float32), tl.zeros([BM], tl.float32)
    attended = tl.zeros([BM, BD], tl.float32)
    border = _clear_keys(clear, row, nk, BN)
    for edge in tl.static_range(2):
        for start in range(border if edge else 0, nk if edge else border, BN):
            keys = _load(k, row, head, start, nk, D, BN, BD, edge)
            scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * factor
            if bias is not None:
                scores += _load_bias(bias, head, block * BM, start, BM, BN).to(tl.float32)
            if edge:
                scores = _masked(scores, mask, row, start, nk, nk_padded, ADDITIVE)[0]
            new_top = tl.maximum(top, tl.max(scores, 1))
            weights, fading = tl.exp2((scores - new_top[:, None]) * LOG2_E), tl.exp2((top - new_top) * LOG2_E)
            top, total = new_top, total * fading + tl.sum(weights, 1)
            values = _load(v, row, head, start, nk, D, BN, BD, edge)
            attended = tl.dot(weights.to(values.dtype), values, attended * fading[:, None], input_precision=PRECISION)
    _store(out, row, head, block * BM, nq, attended * (1 / total)[:, None], D)
    if statistics is not None:
        own = block * BM + tl.arange(0, BM)
        tl.store(statistics + 2 * (row * HEADS + head) * nq + own, top, own < nq)
        tl.store(statistics + (2 * (row * HEADS + head) + 1) * nq + own, tl.log2(total), own < nq)


@triton.jit(do_not_specialize=_LENGTHS)
def query_gradient(
    d_q: Tokens,
    out: Tokens,
    statistics: tl.tensor,
    terms: tl.tensor,
    grad: Tokens,
    q: Tokens,
    k: Tokens,
    v: Tokens,
    bias: "Tokens | None",
    clear: "tl.tensor | None",
    mask: "tl.tensor | None",
    factor: tl.tensor,
    rows: tl.tensor,
    nq: tl.tensor,
    nk: tl.tensor,
    nq_padded: tl.tensor,
    nk_padded: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """It also writes `terms`, for the other two."""
    row, head, block = _assigned(rows, tl.cdiv(nq, BM), HEADS)
    own = block * BM + tl.arange(0, BM)
    queries, d_out = _load(q, row, head, block * BM, nq, D, BM, BD), _load(grad, row, head, block * BM, nq, D, BM, BD)
    expected = tl.sum(_load(out, row, head, block * BM, nq, D, BM, BD).to(tl.float32) * d_out.to(tl.float32), 1)
    line = row * HEADS + head
    top = tl.load(statistics + 2 * line * nq + own, own < nq, _INFINITY)
    below = tl.load(statistics + (2 * line + 1) * nq + own, own < nq, 0.0)
    tl.store(terms + 3 * line * nq_padded + own, top, own < nq)
    tl.store(terms + (3 * line + 1) * nq_padded + own, below, own < nq)
    d_queries, excess = tl.zeros([BM, BD], tl.float32), tl.zeros([BM], tl.float32)
    border = _clear_keys(clear, row, nk, BN)
    for edge in tl.static_range(2):
        for start in range(border if edge else 0, nk if edge else border, BN):
            keys = _load(k, row, head, start, nk, D, BN, BD, edge)
            values = _load(v, row, head, start, nk, D, BN, BD, edge)
            scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * factor
            d_weights = tl.dot(d_out, tl.trans(values), input_precision=PRECISION)
            if bias is not None:
                scores += _load_bias(bias, head, block * BM, start, BM, BN).to(tl.float32)
            if edge:
                scores, live = _masked(scores, mask, row, start, nk, nk_padded, ADDITIVE)
            d_scores = tl.exp2((scores - top[:, None]) * LOG2_E - below[:, None]) * (d_weights - expected[:, None])
            if edge:
                d_scores = tl.where(live, d_scores, 0.0)
            excess += tl.sum(d_scores, 1)
            d_queries = tl.dot(d_scores.to(keys.dtype), keys, d_queries, input_precision=PRECISION)
    # A softmax's gradient sums to zero. What is left comes from the rounding of `out`, and errs alike for all keys.
    tl.store(terms + (3 * line + 2) * nq_padded + own, expected + excess, own < nq)
    _store(d_q, row, head, block * BM, nq, d_queries * factor, D)


@triton.jit(do_not_specialize=_LENGTHS)
def key_gradients(
    d_k: Tokens,
    d_v: Tokens,
    d_mask: "tl.tensor | None",
    terms: tl.tensor,
    grad: Tokens,
    q: Tokens,
    k: Tokens,
    v: Tokens,
    turned_bias: "Tokens | None",
    mask: "tl.tensor | None",
    factor: tl.tensor,
    rows: tl.tensor,
    nq: tl.tensor,
    nk: tl.tensor,
    nq_padded: tl.tensor,
    nk_padded: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Here keys run down a tile and queries across, in the bias too. `d_mask` is [rows, heads, keys]."""
    row, head, block = _assigned(rows, tl.cdiv(nk, BN), HEADS)
    own = block * BN + tl.arange(0, BN)
    keys, values = _load(k, row, head, block * BN, nk, D, BN, BD), _load(v, row, head, block * BN, nk, D, BN, BD)
    d_keys, d_values = tl.zeros([BN, BD], tl.float32), tl.zeros([BN, BD], tl.float32)
    d_offsets = tl.zeros([BN], tl.float32)
    if mask is not None:
        offsets = tl.load(mask + row * nk_padded + own)[:, None]
    for start in range(0, nq, BM):
        queries, d_out = _load(q, row, head, start, nq, D, BM, BD), _load(grad, row, head, start, nq, D, BM, BD)
        top, below, expected = _load_terms(terms, row * HEADS + head, start, nq_padded, BM)
        scores = tl.dot(keys, tl.trans(queries), input_precision=PRECISION) * factor
        d_weights = tl.dot(values, tl.trans(d_out), input_precision=PRECISION)
        if turned_bias is not None:
            scores += _load_bias(turned_bias, head, block * BN, start, BN, BM).to(tl.float32)
        if ADDITIVE:
            hidden = scores + offsets < _MASKED
            # The bound is for queries past the end, whose weights must stay finite.
            scores = tl.minimum(tl.where(hidden, _MASKED, scores + offsets), top[None, :], tl.PropagateNan.ALL)
        elif mask is not None:
            scores = tl.where(offsets == 0, scores, offsets)
        weights = tl.exp2((scores - top[None, :]) * LOG2_E - below[None, :])
        d_scores = weights * (d_weights - expected[None, :])
        if ADDITIVE:
            d_scores = tl.where(hidden, 0.0, d_scores)
        if d_mask is not None:
            d_offsets += tl.sum(d_scores, 1)
        d_values = tl.dot(weights.to(d_out.dtype), d_out, d_values, input_precision=PRECISION)
        d_keys = tl.dot(d_scores.to(queries.dtype), queries, d_keys, input_precision=PRECISION)
    if mask is not None and not ADDITIVE:
        d_keys = tl.where(offsets == 0, d_keys, 0.0)
    _store(d_k, row, head, block * BN, nk, d_keys * factor, D)
    _store(d_v, row, head, block * BN, nk, d_values, D)
    if d_mask is not None:
        tl.store(d_mask + (row * HEADS + head) * nk + own, d_offsets, own < nk)


@triton.jit(do_not_specialize=[*_LENGTHS, "splits"])
def bias_gradient(
    shares: Tokens,
    splits: tl.tensor,
    terms: tl.tensor,
    grad: Tokens,
    q: Tokens,
    k: Tokens,
    v: Tokens,
    bias: Tokens,
    clear: "tl.tensor | None",
    mask: "tl.tensor | None",
    factor: tl.tensor,
    rows: tl.tensor,
    nq: tl.tensor,
    nk: tl.tensor,
    nq_padded: tl.tensor,
    nk_padded: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    BD: tl.constexpr,
    ADDITIVE: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """`shares` is [splits × heads, queries, keys], padded as the bias is. Each split sums over its own rows."""
    down, across = tl.cdiv(nq, BM), tl.cdiv(nk, BN)
    plane, block = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    head, first_query, first_key = plane % HEADS, block // across * BM, block % across * BN
    first = plane // HEADS * tl.cdiv(rows, splits)
    last = tl.minimum(first + tl.cdiv(rows, splits), rows)

    # The rows before `border` mask none of these keys.
    border = tl.where(first_key + BN <= nk, last, first)
    if clear is not None:
        for start in range(first, last, 128):
            some = start + tl.arange(0, 128)
            masks_some = tl.load(clear + some, some < last, nk) < first_key + BN
            border = tl.minimum(border, tl.min(tl.where(masks_some, some, last)))

    own_bias = _load_bias(bias, head, first_query, first_key, BM, BN)
    total = tl.zeros([BM, BN], tl.float32)
    # Triton does not fetch loads this small ahead of their use, so the loop does.
    coming = _load_terms(terms, tl.minimum(first, rows - 1).to(tl.int64) * HEADS + head, first_query, nq_padded, BM)
    for edge in tl.static_range(2):
        for row in range(border if edge else first, last if edge else border):
            queries = _load(q, row, head, first_query, nq, D, BM, BD)
            d_out = _load(grad, row, head, first_query, nq, D, BM, BD)
            keys = _load(k, row, head, first_key, nk, D, BN, BD, edge)
            values = _load(v, row, head, first_key, nk, D, BN, BD, edge)
            top, below, expected = coming
            line = tl.minimum(row + 1, rows - 1).to(tl.int64) * HEADS + head
            coming = _load_terms(terms, line, first_query, nq_padded, BM)
            scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * factor + own_bias.to(tl.float32)
            d_weights = tl.dot(d_out, tl.trans(values), input_precision=PRECISION)
            if edge:
                scores, live = _masked(scores, mask, row, first_key, nk, nk_padded, ADDITIVE)
            weights = tl.exp2((scores - top[:, None]) * LOG2_E - below[:, None])
            if edge:
                weights = tl.where(live, weights, 0.0)
            total += weights * (d_weights - expected[:, None])
    tl.store(_addressed(shares, plane, first_key, first_query, 1, BM, BN), total)
