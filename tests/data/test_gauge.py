"""An alignment past a limit is refused before its end is read, and one at the limit never is."""

import pytest

from foldspeed.data import limits, read_alignment, text
from foldspeed.errors import InputError


def a3m(rows, width):
    lines = "\n".join(["M" * 10] * (width // 10))
    return "# Mine > yours\n" + "".join(f">{i} 3'->5' >x\n; a note in letters\n{lines}\n\n" for i in range(rows))


def stockholm(rows, width):
    paragraph = "".join(f"q{'1' * i} {'M' * 10}--\n#=GR q PP 999\n" for i in range(rows)) + "\n" * 9
    return "# STOCKHOLM 1.0\n#=GS q DE x\n\n" + paragraph * (width // 10) + "//\n"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(text, "_BLOCK", 256)
    monkeypatch.setattr(limits, "MAX_ROWS", 12)
    monkeypatch.setattr(limits, "MAX_RESIDUES", 40)


@pytest.mark.parametrize(("end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16"), ("\r", "utf-8-sig")])
@pytest.mark.parametrize("make", [a3m, stockholm])
def test_at_the_limits_and_past_them(small, write, monkeypatch, make, end, encoding):
    def saved(content):
        return content.replace("\n", end).encode(encoding)

    for block in range(40, 400, 7):
        monkeypatch.setattr(text, "_BLOCK", block)
        assert read_alignment(write("x.a3m", saved(make(12, 40)))).rows.shape == (12, 40)
    for sizes in ((13, 40), (12, 50)):
        with pytest.raises(InputError, match="over the limit"):
            read_alignment(write("x.a3m", saved(make(*sizes))))


@pytest.mark.parametrize(
    ("make", "sizes"), [(a3m, (60, 10)), (a3m, (9, 90)), (stockholm, (60, 10)), (stockholm, (3, 400))]
)
def test_it_is_refused_before_it_is_decoded(small, write, monkeypatch, make, sizes):
    monkeypatch.setattr(text, "_decode", lambda *_: pytest.fail("All of it was read."))
    with pytest.raises(InputError, match="over the limit"):
        read_alignment(write("x.a3m", make(*sizes)))
