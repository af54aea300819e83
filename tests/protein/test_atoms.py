import pytest
import torch

from foldspeed.protein.atoms import atom14_to_atom37, atom37_to_atom14, pseudo_beta, pseudo_beta_mask
from foldspeed.protein.residues import ATOMS, RESIDUE_ATOMS


def test_glycine_alone_stands_on_its_alpha_carbon(randn):
    aatype, positions = torch.arange(22), randn(2, 22, 37, 3)
    chosen = [ATOMS.index("CA" if name == "GLY" else "CB") for name in [*RESIDUE_ATOMS, "gap"]]
    assert torch.equal(pseudo_beta(aatype, positions), positions[:, aatype, chosen])
    assert torch.equal(pseudo_beta_mask(aatype, positions[..., 0]), positions[:, aatype, chosen, 0])


def test_each_slot_goes_to_the_atom_of_its_name():
    spread = atom14_to_atom37(torch.arange(21), torch.arange(1.0, 15).expand(21, 14))
    for row, names in zip(spread.tolist(), RESIDUE_ATOMS.values(), strict=True):
        assert row == [names.index(atom) + 1 if atom in names else 0 for atom in ATOMS]


def test_the_dense_layout_loses_nothing(crystal):
    aatype, positions, mask = crystal
    for x in (positions, mask, torch.stack([positions, -positions])):
        assert torch.equal(atom14_to_atom37(aatype, atom37_to_atom14(aatype, x)), x)


def test_the_wrong_layout_is_refused(crystal):
    aatype, positions, _ = crystal
    with pytest.raises(ValueError, match="ends in"):
        atom14_to_atom37(aatype, positions)
