import pytest

from foldspeed.data.hits import read_hits
from foldspeed.errors import InputError

REST = ["0.9", "60", "3", "0", "1", "60", "1", "60", "1e-9", "99"]
ROWS = [["a", "4faz_C", *REST], ["b", "AF-P1-F1_A", *REST], ["a", "1cih_A", *REST], ["a", "4faz_C", *REST]]
HITS = {"a": ["4faz_C", "1cih_A"], "b": ["AF-P1-F1_A"]}


def table(rows=ROWS, separator="\t", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + "\n" for row in rows)


@pytest.mark.parametrize("cell", ["{}", '"{}"'])
@pytest.mark.parametrize("separator", ["\t", " ", "   ", ",", ", ", ";", "|"])
def test_any_separator_and_quotes(write, separator, cell):
    assert read_hits(write("x.m8", table(ROWS, separator, cell))) == HITS


@pytest.mark.parametrize(
    "text",
    [
        "My hits of 3 May\n\n" + table([["query", "target", *"abcdefghij"], *ROWS]),
        table().replace("\n", "\r\n# Next\r\n\r\n").encode("utf-16"),
        table(separator=";").replace("0.9", "0,9") + ";" * 11,
        table().replace("\t3\t", "\t\t"),
        table().replace("\t99\n", f"\t99\t{'M' * 200_000}\n"),
    ],
    ids=["a title and a header", "Windows and comments", "a spreadsheet", "an empty cell", "a long cell"],
)
def test_it_reads_as_the_clean_table(write, text):
    assert read_hits(write("x.m8", text)) == HITS


@pytest.mark.parametrize("line", [1, 3])
@pytest.mark.parametrize("row", [["a", "4faz", *REST], ["a", "../4faz_C", *REST], ["", "4faz_C", *REST], ROWS[0][:9]])
def test_no_row_is_dropped_in_silence(write, row, line):
    with pytest.raises(InputError) as caught:
        read_hits(write("x.m8", table([*ROWS[: line - 1], row, *ROWS[line:]])))
    assert caught.value.line == line


def test_another_kind_of_file_is_refused(write):
    with pytest.raises(InputError, match="Give an M8 table"):
        read_hits(write("x.m8", ">a\nMKT\n"))
