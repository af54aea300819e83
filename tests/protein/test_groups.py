import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from foldspeed.protein.atoms import atom14_to_atom37, atom37_to_atom14
from foldspeed.protein.frames import Frames
from foldspeed.protein.groups import build_atoms, group_frames, torsion_angles
from foldspeed.protein.residues import GAP
from foldspeed.protein.tables import tables


def rebuild(aatype, positions, mask, renamed=False):
    frames, _, _ = group_frames(aatype, positions, mask)
    angles = torsion_angles(aatype, positions, mask)[renamed]
    return build_atoms(aatype, Frames.from_flat(frames.flat()[:, 0]), angles)[1]


def dihedral(a, b, c, d):
    """The sine and cosine as IUPAC defines them."""
    before, after = torch.linalg.cross(b - a, c - b), torch.linalg.cross(c - b, d - c)
    return normalize(torch.stack([(c - b).norm(dim=-1) * ((b - a) * after).sum(-1), (before * after).sum(-1)], -1))


def test_backbone_torsions_are_the_textbook_ones(crystal):
    angles, _, known = torsion_angles(*crystal)
    n, ca, c, _, o = crystal[1][:, :5].unbind(1)
    assert_close(angles[1:, 0], dihedral(ca[:-1], c[:-1], n[1:], ca[1:]))
    assert_close(angles[1:, 1], dihedral(c[:-1], n[1:], ca[1:], c[1:]))
    assert_close(angles[:, 2], -dihedral(n, ca, c, o))
    assert known[0, :3].tolist() == [0, 0, 1]
    assert known[1:, :3].all()


def test_a_missing_atom_masks_just_the_torsions_that_need_it(crystal):
    aatype, positions, mask = crystal
    without = mask.clone()
    without[10, 2] = 0
    lost = torsion_angles(aatype, positions, mask)[2] - torsion_angles(aatype, positions, without)[2]
    assert lost.nonzero().tolist() == [[10, 1], [10, 2], [11, 0], [11, 1]]


def test_gaps_and_empty_templates_stay_finite(crystal):
    aatype, positions, mask = (torch.stack([x[:20], torch.zeros_like(x[:20])]) for x in crystal)
    aatype[0, 5:8], positions[0, 5:8], mask[0, 5:8] = GAP, 0, 0
    positions = positions.float().requires_grad_()
    angles, renamed, known = torsion_angles(aatype, positions, mask.float())
    (angles + renamed).sum().backward()
    assert angles.isfinite().all()
    assert positions.grad.isfinite().all()
    assert not known[0, 5:8].any()
    assert not known[1].any()
    assert_close(angles[0, 9:], torsion_angles(*crystal)[0][9:20].float(), atol=1e-4, rtol=0)


def test_a_crystal_structure_is_rebuilt_from_its_frames_and_torsions(crystal):
    aatype, positions, mask = crystal
    error = (rebuild(*crystal) - atom37_to_atom14(aatype, positions)).norm(dim=-1)
    known = atom37_to_atom14(aatype, mask) > 0
    # What ideal bonds and angles cost on this chain, worked out apart from this code with DeepMind's own tables.
    assert abs(error[known].square().mean().sqrt() - 0.208898) < 1e-5


def test_atoms_that_deepmind_built_are_rebuilt_exactly(predicted):
    aatype, positions = predicted
    rebuilt = rebuild(aatype, positions, tables().atom37_exists[aatype].double())
    # The ideal coordinates are given to a thousandth of an ångström.
    assert_close(atom14_to_atom37(aatype, rebuilt), positions, atol=2e-3, rtol=0)


def test_the_other_angles_swap_symmetric_atoms(crystal):
    swapped = tables().atom14_swapped[crystal[0]]
    expected = rebuild(*crystal).take_along_dim(swapped[..., None], dim=1)
    assert_close(rebuild(*crystal, renamed=True), expected, atol=0.05, rtol=0)


def test_built_atoms_give_back_their_frames_and_angles(randn):
    aatype = torch.arange(21)
    backbone = Frames.from_quaternion(normalize(randn(3, 21, 4), dim=-1), 10 * randn(3, 21, 3))
    angles = normalize(randn(3, 21, 7, 2), dim=-1)
    frames, positions = build_atoms(aatype, backbone, angles)
    assert not positions[:, tables().atom14_exists == 0].any()

    atoms = atom14_to_atom37(aatype, positions), tables().atom37_exists.double().expand(3, 21, 37)
    measured, _, known = group_frames(aatype, *atoms)
    assert torch.equal(known[0, :20], tables().group_exists[:20].double())
    assert_close(measured.flat()[known > 0], frames.flat()[known > 0], atol=2e-3, rtol=0)
    found, _, known = torsion_angles(aatype, *atoms)
    known[..., :2] = 0  # Omega and phi follow from the backbone frames, not from the angles.
    assert_close(found[known > 0], angles[known > 0], atol=2e-3, rtol=0)


def test_gradients_of_built_atoms(randn):
    def build(flat, angles):
        frames, positions = build_atoms(torch.tensor([1, 7, 17]), Frames.from_flat(flat), angles)
        return frames.flat(), positions

    inputs = randn(3, 12).requires_grad_(), randn(3, 7, 2).requires_grad_()
    assert torch.autograd.gradcheck(build, inputs, fast_mode=True)


def test_autocast_changes_nothing(crystal):
    aatype, positions, mask = crystal
    with torch.autocast("cpu"):
        under_autocast = rebuild(aatype, positions.float(), mask.float())
    assert torch.equal(under_autocast, rebuild(aatype, positions.float(), mask.float()))


def test_no_value_is_read_back_from_the_device(crystal):
    rebuilt = rebuild(*(x.to("meta") for x in crystal))
    assert rebuilt.is_meta
    assert rebuilt.shape == (len(crystal[0]), 14, 3)


def test_no_torsion_is_rounding_noise_whichever_atoms_are_missing():
    generator = torch.Generator().manual_seed(0)
    aatype = torch.randint(22, (500,), generator=generator)
    mask = (torch.rand(500, 37, generator=generator) > 0.4).float()
    positions = (20 + 3 * torch.randn(500, 37, 3, generator=generator)) * mask[..., None]
    single, double = (
        torsion_angles(aatype, positions.to(kind), mask.to(kind))[0] for kind in (torch.float32, torch.float64)
    )
    assert (single - double).abs().max() < 1e-3
    assert not single[0, 0].any()
