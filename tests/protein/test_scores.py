import itertools
import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from foldspeed.protein.frames import Frames
from foldspeed.protein.scores import lddt, rmsd, superpose


def test_lddt_counts_pair_by_pair(randn):
    true, mask = 8 * randn(20, 3), randn(20) > -0.7
    predicted = true + 1.5 * randn(20, 3)
    scores = [[] for _ in true]
    for i, j in itertools.permutations(range(20), 2):
        if mask[i] and mask[j] and (distance := math.dist(true[i], true[j])) < 15:
            error = abs(math.dist(predicted[i], predicted[j]) - distance)
            scores[i] += [error < threshold for threshold in (0.5, 1, 2, 4)]
    each = [sum(row) / len(row) if row else 1 for row in scores]
    assert lddt(predicted, true, mask, per_residue=True).tolist() == pytest.approx(each)
    overall = sum(map(sum, scores)) / sum(map(len, scores))
    assert lddt(torch.stack([predicted, -true]), true, mask).tolist() == pytest.approx([overall, 1])


def test_lddt_is_exact_far_from_the_origin(crystal):
    points = crystal[1][:, 1].float()
    assert lddt(points + 1e4, points, torch.ones(len(points))) == 1


def test_superposition_finds_the_motion_and_ignores_masked_points(randn):
    motion = Frames.from_quaternion(normalize(randn(4, 4)), 20 * randn(4, 3))
    moving, mask = 10 * randn(4, 30, 3), randn(4, 30) > 0
    fixed = torch.where(mask[..., None], motion.unsqueeze(-1).apply(moving), 99.0)
    assert_close(superpose(moving, fixed, mask), motion)
    assert rmsd(moving, fixed, mask).max() < 1e-10


def test_a_mirror_image_is_not_superposed(crystal):
    points = crystal[1][:, 1]
    mask = torch.ones(len(points))
    assert torch.linalg.det(superpose(-points, points, mask).rotation).item() == pytest.approx(1)
    # The best that a rotation can do is to leave the thinnest axis mirrored.
    thinnest = torch.linalg.eigvalsh(torch.cov(points.T, correction=0))[0]
    assert_close(rmsd(-points, points, mask), 2 * thinnest.sqrt())


def test_rmsd_has_the_right_gradient(randn):
    true, mask = randn(8, 3), torch.arange(8) != 3
    assert torch.autograd.gradcheck(lambda x: rmsd(x, true, mask), randn(8, 3).requires_grad_())


@pytest.mark.parametrize("count", [0, 1])
def test_too_few_points_to_compare(randn, count):
    arguments = randn(5, 3), randn(5, 3), torch.arange(5) < count
    assert rmsd(*arguments) < 1e-12
    assert lddt(*arguments) == 1
