import gzip
from unittest import mock

import pytest
from hypothesis import given, strategies

from foldspeed.data import limits
from foldspeed.data.text import lines_of, read_text
from foldspeed.errors import InputError

TEXT = ">protéine 1\nMKTAYIAK\n"


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        *(TEXT.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "\n\0", "\n\ufeff")),
        TEXT.replace(" ", "\xa0"),
        TEXT + "\x1a",
        TEXT.replace("KTA", "\x1b[01;31m\x1b[KKTA\x1b[m"),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
        gzip.compress(TEXT[:9].encode(), mtime=0) + gzip.compress(TEXT[9:].encode(), mtime=0),
    ],
)
def test_every_way_of_saving_reads_the_same(write, content):
    assert read_text(write("a.txt", content)) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b" \r\n\0", "empty"),
        (b"PK\x03\x04\x14\x00\x06\x00", "binary"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-6], "cut short"),
        (TEXT.encode("utf-16")[:-1], "UTF-16 text is cut short"),
    ],
)
def test_bad_files_are_refused_with_the_cause(write, content, message):
    with pytest.raises(InputError, match=f"a.txt: .*{message}"):
        read_text(write("a.txt", content))


@pytest.mark.parametrize(
    ("name", "message"), [("gone", "no such file"), (".", "folder"), ("x" * 300, "cannot be read")]
)
def test_bad_paths_are_refused(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / name)


def test_the_limit_is_on_the_unpacked_size(write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    assert len(read_text(write("fits.gz", gzip.compress(b"A" * 1000)))) == 1000
    with pytest.raises(InputError, match="over the limit of 1,000 bytes"):
        read_text(write("bomb.gz", gzip.compress(b"A" * 1001)))


@given(strategies.text("a\n"), strategies.integers(1, 9))
def test_lines_come_as_from_split(content, block):
    with mock.patch("foldspeed.data.text._BLOCK", block):
        assert list(lines_of(content)) == content.split("\n")
