import itertools
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foldspeed.data import read_alignment
from foldspeed.data.names import distinct_names, safe_name
from foldspeed.data.pairwise import align, blosum62
from foldspeed.protein.residues import ALPHABET, decode, encode
from tools import fuzz

# Each example writes over the last one's file, so they can share a folder.
quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.mark.parametrize("kind", fuzz.KINDS)
def test_damaged_files_give_a_result_or_an_input_error(kind, tmp_path):
    outcomes = list(itertools.islice(fuzz.outcomes(kind, tmp_path), 25 if kind in fuzz.WEIGHTS else 150))
    assert "refused" in outcomes and (outcomes[0] == "read" or kind in ("npz", "pt"))  # Those two are a part only.


@quick
@given(data=st.data(), width=st.integers(1, 8), wrap=st.integers(1, 20))
def test_an_alignment_survives_being_written_out(write, data, width, wrap):
    query = data.draw(st.text(ALPHABET[:-1], min_size=width, max_size=width))
    cells = st.lists(st.tuples(st.integers(0, 3), st.sampled_from(ALPHABET)), min_size=width, max_size=width)
    hits = data.draw(st.lists(cells, max_size=4))
    text = ""
    for row in [query, *("".join("g" * count + letter for count, letter in hit) for hit in hits)]:
        text += ">row\n" + "".join(row[start : start + wrap] + "\n" for start in range(0, len(row), wrap))
    alignment = read_alignment(write("x.a3m", text))
    assert [decode(row) for row in alignment.rows] == [query, *("".join(cell[1] for cell in hit) for hit in hits)]
    assert alignment.deletions[1:].tolist() == [[cell[0] for cell in hit] for hit in hits]


@quick
@given(st.lists(st.text(max_size=150) | st.text("aA_2./", max_size=3), max_size=8))
def test_any_names_become_distinct_file_names(headers):
    names = distinct_names([safe_name(header) for header in headers])
    assert len({name.casefold() for name in names}) == len(headers)
    assert all(name[0] not in ".-" and not set(name) & set("/\\:\0 ") and len(name.encode()) < 120 for name in names)


@quick
@given(*[st.text("WCAG", min_size=1, max_size=9)] * 2)
def test_the_aligner_finds_the_best_of_all_alignments(first, second):
    pairs = blosum62()[np.ix_(encode(first), encode(second))]
    n, m = pairs.shape

    def gap(skipped):
        return -2 - skipped if skipped else 0

    @cache
    def best_from(i, j):
        if i == n - 1 or j == m - 1:
            return pairs[i, j]
        steps = [(k, j + 1) for k in range(i + 1, n)] + [(i + 1, k) for k in range(j + 1, m)]
        return pairs[i, j] + max(gap(a - i + b - j - 2) + best_from(a, b) for a, b in steps)

    score, places = align(first, second, blosum62(), -2.0, -2.0, extend=-1.0)
    assert score == max(best_from(i, j) for i in range(n) for j in range(m) if not (i and j))
    paired = np.flatnonzero(places >= 0)
    skipped = np.diff(paired) + np.diff(places[paired]) - 2
    assert score == pairs[paired, places[paired]].sum() + sum(map(gap, skipped))
