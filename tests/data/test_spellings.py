"""Every reader gives the clean file's result for a file as people save it; and past a limit it refuses."""

import gzip

import pytest

from foldspeed.data import limits, survey
from tools.fuzz import sample

KINDS = ("fasta", "a3m", "sto", "csv", "pdb", "cif")
TITLES = {"fasta": "# Mine", "a3m": "; Mine", "csv": "Mine", "pdb": "Mine", "cif": "# Mine"}
WAYS = {
    "Windows": lambda text, _: text.replace("\n", "\r\n"),
    "old Mac": lambda text, _: text.replace("\n", "\r"),
    "a mark": lambda text, _: text.encode("utf-8-sig"),
    "UTF-16": lambda text, _: text.replace("\n", "\r\n").encode("utf-16"),
    "gzip": lambda text, _: gzip.compress(text.encode(), mtime=0),
    "blank lines": lambda text, _: "\n" + text.replace("\n", "\n\n"),
    "no last line end": lambda text, _: text.rstrip(),
    "a title": lambda text, kind: f"{TITLES.get(kind, '')}\n{text}",
    "lower case": lambda text, _: text.replace("MKTA", "mkta").replace("MK-T", "mk-t").replace("LYS", "lys"),
    "a stop": lambda text, _: text.replace("YIAK", "YIAK*").replace("MKTA,", "MKTA*,").replace("T.A", "T.A*"),
    "semicolons": lambda text, kind: text.replace(",", ";").replace("b; c", "b, c") if kind == "csv" else text,
    "tabs and quotes": lambda text, kind: (
        text.replace("id,sequence,", '"ID"\t"Sequence"\t')
        .replace(",MKTA,", '\t"MKTA"')
        .replace('","', '"\t"')
        .replace('",x', '"\tx')
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_reads_as_the_clean_file(write, kind, way):
    text = sample(kind, None).decode()
    clean = survey(write(f"a/x.{kind}", text)).to_json()
    assert survey(write(f"b/x.{kind.upper()}", WAYS[way](text, kind))).to_json() == clean and not clean["problems"]


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("x.fasta", ">a\nMKT\n" * 7, "MAX_JOBS"),
        ("x.csv", "id,sequence\n" + "a,MKT\n" * 7, "MAX_JOBS"),
        ("x.fasta", ">a\nMKT\n", "MAX_LIST_BYTES"),
        ("x.fasta", ">a\nM:K:T:A:Y:I\n", "MAX_CHAINS"),
        ("x.a3m", ">a\nMKT\n" * 6, "MAX_ROWS"),
        ("x.sto", "# STOCKHOLM 1.0\n" + "".join(f"{x} MKT\n" for x in "abcdef") + "//\n", "MAX_ROWS"),
        ("x.a3m", ">a\nMKT\n>b\nMKT" + "a" * 2**21, "MAX_RECORD_BYTES"),
        (
            "x.pdb",
            "".join(f"ATOM      1  CA  GLY A{x:4}    {3.8 * x:8.3f}   0.000   0.000\n" for x in range(6)),
            "MAX_RESIDUES",
        ),
    ],
    ids=lambda x: x[:16],
)
def test_past_a_limit(write, monkeypatch, name, text, limit):
    assert not survey(path := write(name, text)).problems
    monkeypatch.setattr(limits, limit, 5)
    assert "over the limit of" in survey(path).problems[0].message
