import pytest

from foldspeed.data import read_alignment, read_jobs
from foldspeed.errors import InputError
from foldspeed.protein.residues import decode

CLEAN = ">query\nMKTAYIAK\n>hit\nggMK-AaaaYLAKc\n>other\n--TAYIAR\n"


def rows(alignment):
    return [decode(row) for row in alignment.rows]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN + "\0",
        CLEAN.replace("MKTA", "MKTA\n").replace("aaa", "a\naa"),
        CLEAN.replace("MKTAYIAK", "mktayiak*"),
        CLEAN.replace("--TAYIAR", "--tayiar*"),
        CLEAN.replace("\n", " \n\n# a comment\n"),
        "#8\t1\n" + CLEAN,
        "#8  1\n" + CLEAN,
        ">ss_pred PSIPRED\nCCHHHHCC\n>ss_conf\n98765432\n" + CLEAN,
        ">query\n..MKTA...YIAK.\n>hit\nggMK-AaaaYLAKc\n>other\n..--TA...YIAR.\n",
    ],
)
def test_spellings_read_as_the_clean_file(write, text):
    alignment = read_alignment(write("a.a3m", text))
    assert rows(alignment) == ["MKTAYIAK", "MK-AYLAK", "--TAYIAR"]
    assert alignment.deletions.tolist() == [[0] * 8, [2, 0, 0, 0, 3, 0, 0, 0], [0] * 8]
    assert (alignment.rows.dtype, alignment.deletions.dtype) == ("uint8", "int32")


def test_one_row_is_an_alignment(write):
    assert rows(read_alignment(write("a.a3m", ">peptide\nYYDPETG"))) == ["YYDPETG"]


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (CLEAN + ">second\nGSHMLEDPVD\n>more\nGSHMLEDPVE\n", 7, "'second' has 10 columns .* the query has 8"),
        (CLEAN + ">cut\n", 7, "'cut' has 0 columns"),
        (CLEAN + ">bad\nMKTA\nY1AK\n", 9, "'1' is not an amino acid"),
        (CLEAN + ">bad\nMKTAYIAß\n", 8, "'ß' is not an amino acid"),
        (CLEAN + ">bad\nMKT*YIAK\n", 8, "stop"),
        (">query\nmkta-yiak\n", 2, "Remove the gaps"),
        ("#9\t1\n" + CLEAN, 1, "gives 9 columns, but the query has 8"),
        ("#4,4\t1\n" + CLEAN, 1, "2 lengths but 1"),
        ("#4,4  1,1\n>101\t102\nMKTAYIAK\n>a\nMKTA\n", 4, "side by side"),
        ("#8,8  1,1\n>101\nMKTAYIAK\n", 1, "side by side"),
        ("#4,4\t1,1\n" + CLEAN, None, "complex of 2"),
        ("#8\t1\n", None, "only comments"),
    ],
)
def test_faults_name_their_line(write, text, line, message):
    with pytest.raises(InputError, match=message) as caught:
        read_alignment(write("a.a3m", text))
    assert caught.value.line == line


def test_a_complex_is_cut_into_its_chains(write):
    text = "#4,3  2,1\n>101\t102\nMKTAGSH\n>paired\nMRTAGaaSN\n>a\nMKSA---\n>b\n----GTH\n"
    first, second = read_jobs(write("ab.a3m", text)).jobs[0].chains
    assert (first.sequence, first.copies, rows(first.alignment)) == ("MKTA", 2, ["MKTA", "MRTA", "MKSA"])
    assert (second.sequence, second.copies, rows(second.alignment)) == ("GSH", 1, ["GSH", "GSN", "GTH"])
    assert second.alignment.deletions[1].tolist() == [0, 2, 0]


def test_a_deep_alignment_is_right_in_every_row(write):
    query = "MKTAYIAKQR" * 6
    hits = "".join(f">{row}\n{'a' * (row % 7)}{query[:-1]}{'ACDE'[row % 4]}\n" for row in range(1, 40_000))
    alignment = read_alignment(write("deep.a3m", f">query\n{query}\n{hits}"))
    assert alignment.deletions.sum(axis=1).tolist() == [row % 7 for row in range(40_000)]
    assert decode(alignment.rows[:, -1]) == "RCDE" + "ACDE" * 9_999
