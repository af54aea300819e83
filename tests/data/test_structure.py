import gzip

import gemmi
import numpy as np
import pytest

from foldspeed.data import read_structure
from foldspeed.errors import InputError
from foldspeed.protein.residues import ATOM_INDEX

CA = ATOM_INDEX["CA"]


def atom(residue, number, x, *, name="CA", chain="A", record="ATOM", alt=" ", code=" ", occupancy=1.0):
    return (
        f"{record:<6}    1  {name:<3}{alt}{residue:>3} {chain}{number:>4}{code}   "
        f"{x:8.3f}{1:8.3f}{2:8.3f}{occupancy:6.2f} 20.00\n"
    )


def trace(residues, start=1, **fields):
    return "".join(atom(name, number, 3.8 * number, **fields) for number, name in enumerate(residues.split(), start))


def seqres(residues, chain="A"):
    return f"SEQRES   1 {chain} {len(residues.split()):>4}  {residues}\n"


@pytest.fixture
def read(write):
    return lambda text: read_structure(write("my model.pdb", text))


@pytest.mark.parametrize(
    ("name", "chain_id", "start", "length", "atoms", "resolution"),
    [
        ("d1cih__.pdb.gz", "A", "TEFKAGSAKK", 108, 834, None),
        ("1ABI_H.pdb.gz", "H", "IVEGSDAEIG", 252, 2038, None),
        ("2sdf.pdb.gz", "A", "KPVSLSYRCP", 67, 549, 0.0),
    ],
)
def test_real_files(packaged, name, chain_id, start, length, atoms, resolution):
    (chain,) = read_structure(packaged / "structures" / name)
    assert (chain.id, chain.sequence[:10], len(chain.sequence)) == (chain_id, start, length)
    assert (chain.mask.sum(), chain.resolution) == (atoms, resolution)
    assert not chain.positions[chain.mask == 0].any()


def test_coordinates_are_the_files(cytochrome):
    np.testing.assert_allclose(cytochrome.positions[0, :2], [[5.488, 12.163, -8.75], [5.082, 11.692, -7.4]])


def test_pdb_and_mmcif_give_the_same_chains(packaged, write):
    path = packaged / "structures" / "2gtl.cif.gz"
    chains = read_structure(path)
    again = read_structure(write("2gtl.ENT", gemmi.read_structure(str(path)).make_pdb_string()))
    assert [chain.id for chain in chains] == list("ABCDEFGHIJKLMNO")
    assert (len(chains[0].sequence), chains[0].mask[:, CA].sum(), chains[0].resolution) == (151, 147, 3.5)
    for first, second in zip(chains, again, strict=True):
        assert (first.id, first.sequence, first.resolution) == (second.id, second.sequence, second.resolution)
        np.testing.assert_array_equal(first.positions, second.positions)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "  \n\n  "),
        lambda text: text.lower().replace(" a ", " A "),
        lambda text: "Atomic model, from José\n" + text,
        lambda text: text.replace(" 20.00\n", " 20.00      1ABC 205\n"),
        lambda text: text.replace(" A ", "   "),
        lambda text: f"MODEL        1\n{text}ENDMDL\nMODEL        2\n{trace('TRP TRP')}ENDMDL\n",
        lambda text: f"{text}END\n{text}END\n",
    ],
)
def test_spellings_read_as_the_clean_file(read, change):
    (chain,) = read(change(seqres("GLY MET LYS THR") + trace("MET LYS THR")))
    assert (chain.id, chain.sequence) == ("A", "GMKT")
    np.testing.assert_allclose(chain.positions[:, CA, 0], [0, 3.8, 7.6, 11.4])


def test_insertion_codes_are_residues_in_file_order(read):
    text = atom("SER", 52, 0) + atom("SER", 52, 3.8, code="B") + atom("TYR", 52, 7.6, code="A") + atom("GLY", 53, 11.4)
    assert read(text)[0].sequence == "SSYG"


def test_the_fullest_conformer_is_taken_whole(read):
    text = atom("SER", 1, 1, name="N") + "".join(
        atom("SER", 1, x, name=name, alt=alt, occupancy=occupancy)
        for name in ("CA", "OG")
        for alt, x, occupancy in (("A", 2, 0.3), ("B", 3, 0.7))
    )
    (chain,) = read(text + atom("PRO", 2, 6, alt="A") + atom("LEU", 2, 6, alt="B"))
    assert chain.sequence == "SP"
    assert chain.positions[0, [0, CA, ATOM_INDEX["OG"]], 0].tolist() == [1, 3, 3]


def test_modified_residues_stay_and_ligands_go(read):
    text = "MODRES 1ABC XYZ A    5  CYS\n" + trace("MSE", record="HETATM")
    text += atom("MSE", 1, 5, name="SE", record="HETATM") + trace("SEP HIE", 2)
    for number, name in ((4, "QQQ"), (5, "XYZ")):
        text += "".join(atom(name, number, 3.8 * number, name=each, record="HETATM") for each in ("N", "CA", "C"))
    for number, name in enumerate(("GLU", "CA", "HOH"), 100):
        text += atom(name, number, 9.0 * number, record="HETATM")
    (chain,) = read(text + atom("DA", 1, 0, name="P", chain="B"))
    assert chain.sequence == "MSHXC"
    assert chain.positions[0, ATOM_INDEX["SD"], 0] == 5


@pytest.mark.parametrize("between", ["", "TER\n"])
def test_a_bound_dipeptide_is_not_part_of_the_chain(read, between):
    assert read(trace("MET LYS") + between + trace("HIS ALA", 900, record="HETATM"))[0].sequence == "MK"


def test_ter_at_a_break_loses_nothing(read):
    assert read(trace("MET LYS") + "TER\n" + trace("THR ALA", 7) + "TER\n")[0].sequence == "MKTA"


def test_blank_chains_are_told_apart(read):
    chains = read(trace("MET LYS", chain=" ") + "TER\n" + trace("MET GLY", chain=" "))
    assert [(chain.id, chain.sequence) for chain in chains] == [("A", "MK"), ("B", "MG")]


@pytest.mark.parametrize("offset", [0, 100])
def test_numbers_place_residues_among_repeats(read, offset):
    text = trace("MET LYS TRP", 1 + offset) + trace("GLY", 6 + offset) + trace("THR ALA", 9 + offset)
    (chain,) = read(seqres("MET LYS TRP GLY GLY GLY GLY GLY THR ALA") + text)
    assert chain.mask[:, CA].tolist() == [1, 1, 1, 0, 0, 1, 0, 0, 1, 1]


def test_breaks_place_residues_whose_numbers_do_not(read):
    text = trace("MET LYS GLY") + atom("THR", 4, 30) + atom("ALA", 5, 33.8)
    (chain,) = read(seqres("MET LYS GLY GLY GLY THR ALA") + text)
    assert chain.mask[:, CA].tolist() == [1, 1, 1, 0, 0, 1, 1]


def test_a_modelled_mutation_wins_over_seqres(read):
    assert read(seqres("GLY MET LYS THR ALA TYR ILE") + trace("MET LYS THR TRP TYR ILE"))[0].sequence == "GMKTWYI"


@pytest.mark.parametrize(
    ("header", "resolution"),
    [
        ("REMARK   2 RESOLUTION.    1.80 ANGSTROMS.", 1.8),
        ("REMARK   2 RESOLUTION. NOT APPLICABLE.", 0.0),
        ("TITLE     ALPHAFOLD MONOMER V2.0 PREDICTION FOR A PROTEIN", 0.0),
        ("EXPDTA    X-RAY DIFFRACTION", None),
    ],
)
def test_resolution(read, header, resolution):
    assert read(f"{header}\n{trace('MET LYS')}")[0].resolution == resolution


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (trace("MET LYS").replace("7.600", "7,600"), 2, "x coordinate"),
        (trace("MET LYS").replace("   7.600", "********"), 2, "x coordinate"),
        (trace("MET LYS").replace("   7.600", "    7.600"), 2, "y coordinate"),
        (trace("MET LYS")[:-16], 2, "z coordinate"),
        ("ATOM 1 CA MET A 1 1.0 2.0 3.0\n", 1, "out of place"),
        (trace("MET LYS") + "END\n" + trace("GLY", chain="B"), 4, "follow the END"),
        (trace("MET LYS") + trace("GLY", 3, record="TOM"), 3, "Begin it with ATOM"),
        (trace("MET LYS") * 2, None, "occurs twice"),
        (seqres("MET LYS") + trace("MET LYS THR"), None, "THR 3 of chain A has no place"),
        (atom("HOH", 1, 0, name="O"), None, "No protein"),
        (">a\nMKT\n", None, "No protein"),
        ("data_x\n_entry.id x\n", None, "0 data blocks"),
        ("data_x\nloop_\n_atom_site.id\n_atom_site.Cartn_x\n1 2.0\n2", 2, "cut short"),
    ],
)
def test_faults_are_refused(read, text, line, message):
    with pytest.raises(InputError, match=message) as caught:
        read(text)
    assert caught.value.line == line


@pytest.mark.parametrize("name", ["N A", "C 1", "O5*"])
def test_a_ligand_of_an_old_file_may_have_a_space_in_an_atoms_name(read, name):
    (chain,) = read(trace("MET LYS") + atom("HEM", 3, 0, name=name, record="HETATM"))
    assert chain.sequence == "MK"


@pytest.mark.parametrize("value", ["?", "7,6", "abc"])
def test_a_bad_mmcif_coordinate_is_refused(read, value):
    structure = gemmi.read_pdb_string(trace("MET LYS"))
    structure.setup_entities()
    text = structure.make_mmcif_document().as_string()
    assert read(text)[0].sequence == "MK"
    with pytest.raises(InputError, match="CA of LYS 2 in chain A has a coordinate"):
        read(text.replace(" 7.6 ", f" {value} "))
