"""The floating-point operations in the matrix products that each algorithm needs. Nothing else is counted."""

from typing import NamedTuple

from foldspeed.bench.records import Case
from foldspeed.config import preset


class Count(NamedTuple):
    """Multiply-adds going forward."""

    recomputed: int  # A fused op's backward needs these results, and has not kept them.
    once: int  # Backward has what these give, or does not read it.


def _attention(tokens: int, keys: int, width: int, hidden: int, bias: int = 0) -> Count:
    return Count(tokens * hidden * (4 * width + 2 * keys), tokens * hidden * width + bias)


def _transition(tokens: int, width: int, factor: int) -> Count:
    return Count(tokens * factor * width**2, tokens * factor * width**2)


def _counts(case: Case) -> dict[str, Count]:
    config, n, s = preset(case.preset), case.residues, case.sequences
    msa, pair, extra = config.msa, config.pair, config.extra_msa
    msa_hidden, pair_hidden, extra_hidden = (part.heads * part.head_width for part in (msa, pair, extra))
    bias, core = n * n * pair.width * pair.heads, n**3 * pair_hidden
    triangle = _attention(n * n, n, pair.width, pair_hidden, bias)
    product = Count(
        n * n * pair.width * (3 * pair.triangle_width + pair.width), n * n * pair.triangle_width * (2 * pair.width + n)
    )
    extra_tokens = n * config.features.extra_rows
    block = {
        "row_attention": _attention(s * n, n, msa.width, msa_hidden, n * n * pair.width * msa.heads),
        "column_attention": _attention(s * n, s, msa.width, msa_hidden),
        "msa_transition": _transition(s * n, msa.width, msa.transition_factor),
        "outer_product_mean": Count(
            n * n * s * msa.outer_width**2,
            msa.outer_width * (2 * s * n * msa.width + n * n * msa.outer_width * pair.width),
        ),
        **dict.fromkeys(("outgoing_multiplication", "incoming_multiplication"), product),
        **dict.fromkeys(("starting_attention", "ending_attention"), triangle),
        "pair_transition": _transition(n * n, pair.width, pair.transition_factor),
    }
    return block | {
        "block": Count(*map(sum, zip(*block.values(), strict=True))),
        "pair_bias": Count(0, bias),
        "attention": Count(core, core),
        "global_attention": Count(
            extra_tokens * (extra.width * (2 * extra.head_width + extra_hidden) + 2 * extra_hidden)
            + n * extra.width * extra_hidden,
            extra_tokens * extra_hidden * extra.width,
        ),
    }


def flop(case: Case, recomputes: bool) -> int | None:
    """None for the whole model. Backward is two products for each one forward."""
    if (count := _counts(case).get(case.subject)) is None:
        return None
    return 2 * (sum(count) if case.mode == "forward" else 3 * sum(count) + recomputes * count.recomputed)
