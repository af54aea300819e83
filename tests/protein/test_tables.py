import pytest
import torch

from foldspeed.protein import tables as constants
from foldspeed.protein.atoms import atom37_to_atom14
from foldspeed.protein.frames import _algebra, quaternion_product
from foldspeed.protein.residues import ALPHABET, UNKNOWN
from foldspeed.protein.tables import tables


def test_every_table_has_a_row_for_each_residue_type():
    for name, tensor in vars(tables("cpu", torch.float64)).items():
        assert len(tensor) == 21, name
        assert tensor.dtype in (torch.float64, torch.int64), name
    assert not tables().atom14_exists[UNKNOWN].any()
    assert torch.equal(tables().atom14_radius > 0, tables().atom14_exists > 0)


def test_chi_angles():
    table = tables()
    counts = dict(zip(ALPHABET, table.chi_mask.sum(-1).tolist(), strict=False))
    assert [counts[letter] for letter in "GASVPLMEKRX"] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 0]
    periodic = {(ALPHABET[i], chi + 1) for i, chi in table.chi_pi_periodic.nonzero().tolist()}
    assert periodic == {("D", 2), ("E", 3), ("F", 2), ("Y", 2)}


@pytest.mark.parametrize(
    ("slot", "lower", "upper"),
    [(0, 0, 0), (1, 1.219, 1.699), (2, 1.8816531, 3.0373003), (3, 1.57, 1e10), (5, 0, 0)],
    ids=["itself", "bond", "angle", "contact", "absent"],
)
def test_bounds_from_the_nitrogen_of_alanine_are_deepminds(slot, lower, upper):
    table = tables()
    for pair in ((0, 0, slot), (0, slot, 0)):
        assert table.atom14_lower_bound[pair].item() == pytest.approx(lower, rel=1e-6)
        assert table.atom14_upper_bound[pair].item() == pytest.approx(upper, rel=1e-6)


def test_a_crystal_structure_keeps_within_the_bounds(crystal):
    aatype, positions, mask = crystal
    table = tables("cpu", torch.float64)
    points, known = atom37_to_atom14(aatype, positions), atom37_to_atom14(aatype, mask) > 0
    distances = (points[:, :, None] - points[:, None]).norm(dim=-1)
    inside = (table.atom14_lower_bound[aatype] <= distances) & (distances <= table.atom14_upper_bound[aatype])
    assert inside[known[:, :, None] & known[:, None]].all()


def test_a_crystal_structure_has_these_peptide_bonds(crystal):
    _, positions, _ = crystal
    ca, c, n, next_ca = positions[:-1, 1], positions[:-1, 2], positions[1:, 0], positions[1:, 1]
    assert abs((c - n).norm(dim=-1).median() - constants.C_N_LENGTH) < constants.C_N_DEVIATION
    at_c, at_n = torch.cosine_similarity(ca - c, n - c), torch.cosine_similarity(c - n, next_ca - n)
    assert abs(at_c.median() - constants.COS_CA_C_N) < 0.0311  # Its standard deviation.
    assert abs(at_n.median() - constants.COS_C_N_CA) < constants.COS_C_N_CA_DEVIATION


def test_constants_first_made_for_inference_serve_for_training():
    tables.cache_clear()
    _algebra.cache_clear()
    with torch.inference_mode(), torch.autocast("cpu"):
        first = tables()
        quaternion_product(torch.ones(4), torch.ones(4))
    assert tables() is first
    assert first.group_fixed.dtype == torch.float32
    x = torch.ones(4, requires_grad=True)
    (quaternion_product(x, x) * first.chi_mask).sum().backward()
    assert x.grad.any()
