from contextlib import suppress
from functools import cache

import gemmi
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from foldspeed.data import read_alignment, read_structure, survey
from foldspeed.data.names import distinct_names, safe_name
from foldspeed.data.pairwise import align, blosum62
from foldspeed.errors import InputError
from foldspeed.protein.residues import ALPHABET, decode, encode

# Each example writes over the last one's file, so they can share a folder.
quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

PDB = """\
SEQRES   1 A    3  GLY MET LYS
ATOM      1  N   MET A   1       1.000   2.000   3.000  1.00 20.00           N
ATOM      2  CA  MET A   1       2.000   2.000   3.000  1.00 20.00           C
ATOM      3  CA  LYS A   2       5.800   2.000   3.000  1.00 20.00           C
TER
END
"""


def sample(extension):
    if extension == "cif":
        structure = gemmi.read_pdb_string(PDB)
        structure.setup_entities()
        return structure.make_mmcif_document().as_string()
    return {"pdb": PDB, "fasta": ">a\nMKTA\n>b\nGS:HM*\n", "a3m": "#2,2\t1,1\n>a\nMKTA\n>b\nM-aaTA\n"}[extension]


@pytest.mark.parametrize("extension", ["fasta", "a3m", "pdb", "cif"])
@quick
@given(data=st.data())
def test_any_bytes_give_a_result_or_an_input_error(write, extension, data):
    clean = sample(extension).encode()
    start = data.draw(st.integers(0, len(clean)))
    damage = data.draw(st.binary(max_size=6) | st.text("\n\t >#*:-.,'?_019Aa", max_size=6).map(str.encode))
    damaged = clean[:start] + damage + clean[start + data.draw(st.integers(0, 8)) :]
    for content in (damaged, clean[:start], data.draw(st.binary(max_size=60))):
        path = write(f"x.{extension}", content)
        found = survey(path)
        assert found.jobs or found.structures or found.problems
        with suppress(InputError):
            assert all(np.isfinite(chain.positions).all() for chain in read_structure(path))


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
