import numpy as np

from foldspeed.features import single_sequence, unique_rows
from foldspeed.protein.records import Alignment
from foldspeed.protein.residues import decode, encode


def test_the_first_of_equal_rows_stays_with_its_deletions():
    rows = np.stack([encode(row) for row in ("WY", "A-", "WY", "AC", "A-")])
    kept = unique_rows(Alignment(rows, np.arange(10, dtype=np.int32).reshape(5, 2)))
    assert [decode(row) for row in kept.rows] == ["WY", "A-", "AC"]
    assert kept.deletions.tolist() == [[0, 1], [2, 3], [6, 7]]


def test_a_single_sequence():
    alignment = single_sequence("ARX")
    assert alignment.rows.tolist() == [[0, 1, 20]]
    assert alignment.deletions.tolist() == [[0, 0, 0]]
