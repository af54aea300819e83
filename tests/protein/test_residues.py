import numpy as np
import pytest

from foldspeed.protein.residues import ALPHABET, ATOMS, GAP, RESIDUE_ATOMS, THREE_LETTERS, UNKNOWN, decode, encode


def test_encoding_follows_the_alphabet():
    codes = encode(ALPHABET)
    assert codes.dtype == np.uint8
    assert codes.tolist() == list(range(22))
    assert decode(codes) == ALPHABET
    assert encode("X-").tolist() == [UNKNOWN, GAP]
    assert decode(encode("")) == ""


def test_rare_letters_get_stand_ins():
    assert decode(encode("BZUJO")) == "DECXX"


@pytest.mark.parametrize("letter", ["a", "5", "*", " ", "é", "\0"])
def test_other_characters_are_refused_with_their_position(letter):
    with pytest.raises(ValueError, match="at position 3"):
        encode(f"AC{letter}D")


def test_names():
    assert [THREE_LETTERS[letter] for letter in "ANQKWYX"] == ["ALA", "ASN", "GLN", "LYS", "TRP", "TYR", "UNK"]
    assert len(ATOMS) == 37
    assert {atom for atoms in RESIDUE_ATOMS.values() for atom in atoms} == set(ATOMS) - {"OXT"}
