import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize
from torch.testing import assert_close

from foldspeed.protein.frames import Frames, quaternion_product, rotation_to_quaternion


def rotation_of(quaternion):
    return Frames.from_quaternion(quaternion, quaternion[..., 1:]).rotation


@pytest.fixture
def frames(randn):
    return lambda *shape: Frames.from_quaternion(normalize(randn(*shape, 4), dim=-1), 10 * randn(*shape, 3))


def test_a_quaternion_turns_about_its_axis_by_the_right_hand_rule(randn):
    turn = randn(9, 3)
    half = turn.norm(dim=-1, keepdim=True) / 2
    quaternion = torch.cat([half.cos(), half.sin() * normalize(turn)], dim=-1)
    generator = torch.linalg.cross(turn[:, None], torch.eye(3, dtype=torch.float64)[None]).mT.contiguous()
    assert_close(rotation_of(quaternion), torch.linalg.matrix_exp(generator))
    assert_close(rotation_of(3 * quaternion), 9 * rotation_of(quaternion))


def test_the_product_of_quaternions_composes_rotations(randn):
    a, b = randn(5, 1, 4), randn(3, 4)
    assert_close(rotation_of(quaternion_product(a, b)), rotation_of(a) @ rotation_of(b))
    _, i, j, k = torch.eye(4)
    assert_close(quaternion_product(i, j), k)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(-2, 2) | st.integers(-10_000, 10_000), min_size=4, max_size=4).filter(any))
def test_a_rotation_gives_back_its_quaternion_even_at_half_a_turn(components):
    quaternion = normalize(torch.tensor(components, dtype=torch.float32), dim=0)
    found = rotation_to_quaternion(rotation_of(quaternion))
    assert_close(found * (found @ quaternion).sign(), quaternion, atol=1e-6, rtol=0)


def test_frames_broadcast_over_points(frames, randn):
    motions, points = frames(5), randn(7, 3)
    moved = motions.unsqueeze(-1).apply(points)
    assert_close(moved, points @ motions.rotation.mT + motions.translation[:, None])
    assert_close(motions.unsqueeze(1).apply_inverse(moved), points.expand(5, 7, 3))


def test_flat_is_the_rotation_by_rows_then_the_translation():
    flat = torch.arange(24.0).view(2, 12)
    motions = Frames.from_flat(flat)
    assert motions.rotation[0, 1].tolist() == [3, 4, 5]
    assert motions.translation[0].tolist() == [9, 10, 11]
    assert torch.equal(motions.flat(), flat)


def test_three_points_give_back_the_frame_that_placed_them(frames):
    motions = frames(6)
    local = torch.tensor([[-1.5, 0, 0], [0, 0, 0], [0.7, 1.2, 0]], dtype=torch.float64)
    assert_close(Frames.from_points(*map(motions.apply, local)), motions)


def test_points_that_coincide_give_finite_frames_and_gradients():
    points = torch.zeros(3, 3, requires_grad=True)
    flat = Frames.from_points(*points).flat()
    flat.sum().backward()
    assert flat.isfinite().all()
    assert points.grad.isfinite().all()


def test_autocast_changes_nothing(randn):
    quaternion, points = normalize(randn(6, 4).float()), 50 * randn(6, 3).float()

    def work():
        motions = Frames.from_quaternion(quaternion_product(quaternion, quaternion), points)
        return motions, motions.apply(points), motions.apply_inverse(-points), rotation_to_quaternion(motions.rotation)

    with torch.autocast("cpu"):
        under_autocast = work()
    assert_close(under_autocast, work(), atol=0, rtol=0)
