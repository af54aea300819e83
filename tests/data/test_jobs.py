import gzip

import pytest

from foldspeed.data import read_jobs

SEQUENCE = "MKTAYIAKQRQISFVKSHFSRQ"


def summary(jobs):
    return [(job.name, [(chain.sequence, chain.copies) for chain in job.chains]) for job in jobs]


def a3m(query, depth):
    return f">row\n{query}\n" * depth


@pytest.mark.parametrize(
    "text",
    [
        ">a\nMKTAYIAK\n>b\nGSHM",
        "# designs\n\n> a \nmkta\nyiak*\n\n;old\n  >b\nGS HM\t\n",
        ">a\nMKTAYIAK\n*\n#>c\n#AAAA\n>b\nGSHM\n",
    ],
)
@pytest.mark.parametrize("name", ["x.fasta", "x.FA", "x.txt"])
def test_spellings_read_as_the_clean_file(write, text, name):
    found = read_jobs(write(name, text))
    assert summary(found.jobs) == [("a", [("MKTAYIAK", 1)]), ("b", [("GSHM", 1)])]
    assert not found.problems


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("mkta-yiak", 4, "Remove the gaps"),
        ("MKTA\n5 YIAK", 5, "'5' is not an amino acid. Remove the position numbers"),
        ("MKTA*YIAK", 4, "stop"),
        ("MKTAYIAK:", 3, "empty chain"),
        ("MKTA:dna|ACGT", 4, "Only proteins"),
        ("MKTA>next", 4, "line of its own"),
        ("", 3, "no sequence"),
        ("A" * 10_001, 3, "limit of 10,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_record_does_not_stop_the_others(write, body, line, message):
    found = read_jobs(write("x.fasta", f">a\nMKT\n>bad\n{body}\n>b\nGSH\n"))
    (problem,) = found.problems
    assert [job.name for job in found.jobs] == ["a", "b"]
    assert problem.line == line
    assert message in problem.message


def test_text_with_no_header_is_refused(write):
    (problem,) = read_jobs(write("x.fasta", "My designs\n>a\nMKT\n")).problems
    assert (problem.line, "before any header" in problem.message) == (1, True)


def test_rare_letters_and_dna_are_noted(write):
    found = read_jobs(write("x.fasta", f">a\nMKUBZ\n>gene\n{'ATGC' * 10}\n"))
    assert found.jobs[0].chains[0].sequence == "MKCDE"
    assert "U as C" in found.notes[0]
    assert "DNA" in found.notes[1]


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_complex_is_parsed_and_refused_by_every_route(write, in_folder):
    path = write("in/x.fasta", ">ab\nMKTAYIAK:GSHMLEDP:mktayiak\n>c\nMKT\n")
    found = read_jobs(path.parent if in_folder else path)
    assert summary(found.refused) == [("ab", [("MKTAYIAK", 2), ("GSHMLEDP", 1)])]
    assert summary(found.jobs) == [("c", [("MKT", 1)])]
    assert "complex of 3 chains" in found.problems[0].message


def test_a_homodimer_header_is_not_taken_for_a_monomer(write):
    found = read_jobs(write("x.a3m", "#4\t2\n>101\nMKTA\n"))
    assert (found.jobs, summary(found.refused)) == ([], [("x", [("MKTA", 2)])])


def test_names_are_safe_and_distinct(write):
    headers = ["design", "Design", "design_2", "design", "../../etc/x", "-rf", "", "é" * 300, "é" * 301, "a b|c"]
    found = read_jobs(write("x.fasta", "".join(f">{header}\nMKT\n" for header in headers)))
    assert [job.name for job in found.jobs] == [
        *("design", "Design_3", "design_2", "design_4", "_._.._etc_x", "_rf", "x"),
        *("é" * 50, "é" * 50 + "_2", "a_b_c"),
    ]
    assert len(found.notes) == 3


def test_a_folder_accounts_for_every_entry(write, tmp_path):
    write("b.v1.A3M.GZ", gzip.compress(a3m("GSHM", 2).encode()))
    for name, text in {"a.fa": ">a\nMKT", "empty.fasta": "", "._a.fa": "\0\5", "n.txt": "x", "old/c.fa": "x"}.items():
        write(name, text)
    found = read_jobs(tmp_path)
    assert [job.name for job in found.jobs] == ["a", "b.v1"]
    assert [problem.file for problem in found.problems] == [str(tmp_path / "empty.fasta")]
    assert [note.split(": ")[0] for note in found.notes] == [
        str(tmp_path / name) for name in ("._a.fa", "n.txt", "old")
    ]


def test_alignments_are_found_by_sequence_and_the_deepest_wins(write, tmp_path):
    for name, text in {"a": a3m("GSHM", 9), "b": a3m(SEQUENCE, 2), "deep/c": a3m(SEQUENCE, 5)}.items():
        write(f"msas/{name}.a3m", text)
    found = read_jobs(write("x.fasta", f">a\n{SEQUENCE.lower()}\n>b\nGSHM\n"), tmp_path / "msas")
    assert [len(job.chains[0].alignment.rows) for job in found.jobs] == [5, 9]
    assert "2 alignments match" in found.notes[0]


@pytest.mark.parametrize("named_too", [False, True])
def test_an_alignment_beside_its_record_is_not_folded_twice(write, tmp_path, named_too):
    write("x.fasta", f">x\n{SEQUENCE}\n")
    write("x.a3m", a3m(SEQUENCE, 3))
    found = read_jobs(tmp_path, tmp_path if named_too else None)
    assert [(job.name, len(job.chains[0].alignment.rows)) for job in found.jobs] == [("x", 3)]
    assert any("x.a3m: used as the alignment" in note for note in found.notes)
    assert not any("alignments match" in note for note in found.notes)


@pytest.mark.parametrize(("tag", "place"), [("", 12), ("HHHHHH", 18)])
def test_a_near_miss_shows_the_difference(write, tmp_path, tag, place):
    write("msas/a.a3m", a3m("GSHMLEDP", 2))
    write("msas/near.a3m", a3m(SEQUENCE, 2))
    found = read_jobs(write("x.fasta", f">x\n{tag}{SEQUENCE.replace('QIS', 'QWS')}\n"), tmp_path / "msas")
    message = found.problems[0].message
    assert not found.jobs
    assert all(part in message for part in ("near.a3m", f"residue {place} ", "AKQRQ[W]SFVKS", "AKQRQ[I]SFVKS"))


def test_missing_alignments_are_a_problem_only_if_named(write, tmp_path):
    path = write("x.fasta", ">x\nMKT\n")
    assert read_jobs(path).jobs[0].chains[0].alignment is None
    assert "no such file" in read_jobs(path, tmp_path / "gone").problems[0].message
