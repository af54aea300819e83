import gzip

import pytest

from foldspeed.data import read_jobs
from foldspeed.data.a3m import a3m_chains
from foldspeed.protein.residues import decode
from tests.support.models import CYTOCHROME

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
def test_a_complex_is_read_alike_by_every_route(write, in_folder):
    path = write("in/x.fasta", ">ab\nMKTAYIAK:GSHMLEDP:mktayiak\n>c\nMKT\n")
    found = read_jobs(path.parent if in_folder else path)
    assert summary(found.jobs) == [("ab", [("MKTAYIAK", 2), ("GSHMLEDP", 1)]), ("c", [("MKT", 1)])]
    assert found.jobs[0].order == (0, 1, 0) and not found.problems


def test_a_homodimer_header_is_not_taken_for_a_monomer(write):
    assert summary(read_jobs(write("x.a3m", "#4\t2\n>101\nMKTA\n")).jobs) == [("x", [("MKTA", 2)])]


def test_too_many_chains_are_refused(write):
    found = read_jobs(write("x.a3m", "#4\t99999\n>101\nMKTA\n"))
    assert not found.jobs and "limit of 1,000" in found.problems[0].message


@pytest.mark.parametrize(
    "text",
    [
        "id,sequence\n007,MKTA:GSH\nNA,MKT\n",
        "id\tsequence\r\n007\tMKTA:GSH\r\n\r\nNA\tMKT",
        'My screen\n\n"Sequence"; "ID";note\n"mkta:gsh"; 007;"a; b"\n;;\nMKT*;NA\n',
    ],
)
@pytest.mark.parametrize("name", ["x.csv", "x.TSV"])
def test_tables_read_as_the_clean_one(write, text, name):
    found = read_jobs(write(name, text))
    assert summary(found.jobs) == [("007", [("MKTA", 1), ("GSH", 1)]), ("NA", [("MKT", 1)])] and not found.problems


@pytest.mark.parametrize(
    ("name", "text", "line", "message"),
    [
        ("x.csv", "a,MKT\n", 1, "needs the columns id and sequence, but has 'a', 'MKT'"),
        ("x.csv", "id,sequence\n", None, "no row"),
        ("x.csv", "id,sequence\na,b,MKT\n", 2, "3 cells"),
        ("x.csv", 'id,sequence\na,"MKT\n', 2, "quotes"),
        ("x.csv", "id,sequence\na,MKT\nb,MK5\n", 3, "'5'"),
        ("x.sto", "# STOCKHOLM 1.0\nq MKT\n", None, "closing '//'"),
        ("x.sto", "# STOCKHOLM 1.0\nq MKT\nr MK\n//\n", 3, "2 columns, but the query has 3"),
        ("x.sto", "# STOCKHOLM 1.0\nq MKT\n//\nq MKT\n//\n", 4, "second alignment"),
    ],
)
def test_faults_in_tables_and_stockholm_name_their_line(write, name, text, line, message):
    (problem,) = read_jobs(write(name, text)).problems
    assert (problem.line, message in problem.message) == (line, True), problem


def test_a_row_may_name_its_alignment_and_templates(write):
    alignment, template = write("msas/a.a3m", a3m("MKTA", 3)), write("t.pdb", "x")
    found = read_jobs(write("x.csv", "id,sequence,a3mpath,templatepath\na,MKTA,msas/a.a3m,t.pdb\nb,MKTW,msas/a.a3m\n"))
    assert [(job.chains[0].depth, job.templates) for job in found.jobs] == [(3, template)]
    assert found.problems[0].line == 3 and str(alignment) in found.problems[0].message


def test_a_column_is_read_or_noted(write):
    write("a.a3m", a3m("MKTA", 3))
    found = read_jobs(write("x.csv", "id,sequence,A3M_path,template\na,MKTA,a.a3m,t.pdb\n"))
    assert found.jobs[0].chains[0].depth == 3
    assert found.notes[0].endswith("templatepath are read, and not 'template'.")


def test_one_alignment_for_each_protein_serves_many_pairs(write, tmp_path):
    for name, text in {"a": a3m("MKTA", 3), "b": a3m("GSH", 2), "c": a3m("WWA", 1)}.items():
        write(f"msas/{name}.a3m", text)
    write("msas/bc.a3m", "#3,3\t1,1\n>101\t102\nGSHWWA\n>pair\nGTHWFA\n>b\nGAH---\n")
    ab, cb = read_jobs(write("x.fasta", ">ab\nMKTA:GSH\n>cb\nWWA:GSH\n"), tmp_path / "msas").jobs
    assert [(x.depth, x.paired) for x in ab.chains] == [(3, None), (2, None)]
    assert [decode(x.paired.rows[1]) for x in cb.chains] == ["WFA", "GTH"]


def test_openfolds_folder_is_one_protein(write, tmp_path):
    write("1abc_A/uniref90_hits.sto", "# STOCKHOLM 1.0\n\nq MK-\nr MRW\n#=GC RF xx.\n\nq TA\nr -A\n//\n")
    write("1abc_A/bfd_uniref_hits.a3m", ">q\nMKTA\n>s\nMKSA\n")
    write("1abc_A/uniprot_hits.sto", "# STOCKHOLM 1.0\nq MKTA\nsp|P12345|X_HUMAN/1-4 LKTA\n//\n")
    write("1abc_A/hmm_output.sto", "# STOCKHOLM 1.0\nt WWWW\n//\n")
    for found in (read_jobs(tmp_path / "1abc_A"), read_jobs(write("x.fasta", ">1abc_A\nMKTA\n"), tmp_path)):
        ((chain,),) = (job.chains for job in found.jobs)
        rows = dict(zip(map(decode, chain.alignment.rows), chain.alignment.deletions.tolist(), strict=True))
        assert rows == {"MKTA": [0] * 4, "MKSA": [0] * 4, "MR-A": [0, 0, 1, 0]} and found.jobs[0].name == "1abc_A"
        assert list(chain.with_species.species)[1] == "HUMAN" and not found.problems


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


@pytest.mark.parametrize("line", ["#4,3", "#4,3\t1,1,", "#4,3\\t1,1", "#4,3\t1 1", "#4,3\t1,1 # mine", "#7\\t2"])
def test_a_mistyped_layout_is_not_read_as_one_chain(write, line):
    (problem,) = read_jobs(write("x.a3m", f"# From my screen\n{line}\n>101\t102\nMKTAGSH\n")).problems
    assert problem.line == 2 and "lengths and then the copies" in problem.message


def test_a_layout_may_follow_a_comment(write):
    found = read_jobs(write("x.a3m", "# A -> B\n#4,3\t1,2\n>101\t102\nMKTAGSH\n"))
    assert summary(found.jobs) == [("x", [("MKTA", 1), ("GSH", 2)])]


def test_in_a_folder_a_single_record_is_named_as_its_file(write, tmp_path):
    path, _ = write("lysozyme.fasta", ">sp|P1|X\nMKT\n"), write("more.fasta", ">a\nMKT\n>b\nGSH\n")
    assert [x.name for x in read_jobs(tmp_path).jobs + read_jobs(path).jobs] == ["lysozyme", "a", "b", "sp_P1_X"]


def test_a_folder_of_structures_gives_jobs_and_a_break_is_noted(write, tmp_path):
    atoms = [x for x in gzip.decompress(CYTOCHROME[0].read_bytes()).decode().splitlines() if x.startswith("ATOM")]
    for name, left_out in (("broken", range(20, 24)), ("whole", ())):
        write(f"{name}.pdb", "\n".join(x for x in atoms if int(x[22:26]) not in left_out))
    found = read_jobs(tmp_path)
    assert [(x.name, x.residues) for x in found.jobs] == [("broken", 104), ("whole", 108)]
    assert ["broken.pdb: chain A is broken" in note for note in found.notes] == [True]


def test_a_folder_that_many_rows_name_is_read_once(write, monkeypatch):
    sequences, read = ["MKTAYIAK", "GSHMLE", "AAWWCC"], []
    for number, x in enumerate(sequences):
        write(f"msas/{number}.a3m", f">q\n{x}\n" * (number + 2))
    table = write("x.csv", "id,sequence,a3mpath\n" + "".join(f"{x},{x},msas\n" for x in [*sequences, "MKT"]))
    monkeypatch.setattr("foldspeed.data.library.a3m_chains", lambda path: read.append(path) or a3m_chains(path))
    found = read_jobs(table)
    assert [job.chains[0].depth for job in found.jobs] == [2, 3, 4] and len(read) == 3
    assert [x.line for x in found.problems] == [5]
