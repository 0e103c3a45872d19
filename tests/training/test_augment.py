import pytest
import torch
import torch.nn.functional as F
from torch import nn

import slopecap as sc
from slopecap.training.augment import DRAWS, KINDS, augment

CHOICES = [*([kind] for kind in KINDS), list(KINDS)]


def seeded(images, kinds):
    torch.manual_seed(1)
    return augment(images, kinds)


@pytest.mark.parametrize("kinds", CHOICES)
@pytest.mark.parametrize("shape", [(3, 8, 8), (1, 7, 12), (3, 1, 1), (3, 2, 9)])
def test_layout_shape_and_type_are_kept(kinds, shape):
    images = torch.rand(5, *shape) * 2 - 1
    plain = seeded(images, kinds)
    last = seeded(images.to(memory_format=torch.channels_last), kinds)
    assert plain.shape == images.shape and plain.is_contiguous()
    assert last.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(last, plain)
    assert augment(images.bfloat16(), kinds).dtype == torch.bfloat16


def test_no_kinds_change_nothing_and_draw_nothing():
    images, state = torch.zeros(2, 3, 4, 4), torch.get_rng_state()
    assert augment(images, []) is images
    assert torch.equal(torch.get_rng_state(), state)


def test_colour_is_brightness_then_saturation_then_contrast():
    images = torch.rand(6, 3, 5, 4) * 2 - 1
    draws = torch.rand(6, DRAWS)
    brightness, saturation, contrast = draws.T[:3, :, None, None, None]
    expected = images + brightness - 0.5
    expected = expected.mean(1, keepdim=True).lerp(expected, saturation * 2)
    expected = expected.mean((1, 2, 3), keepdim=True).lerp(expected, contrast + 0.5)
    torch.testing.assert_close(augment(images, ["colour"], draws), expected)


def test_an_image_s_change_depends_on_its_own_draws_alone():
    images, draws = torch.rand(6, 3, 8, 8), torch.rand(6, DRAWS)
    whole = augment(images, KINDS, draws)
    torch.testing.assert_close(augment(images[4:], KINDS, draws[4:]), whole[4:])


def test_translation_gives_every_shift_up_to_an_eighth_and_no_other():
    image = torch.rand(3, 8, 16)
    padded = F.pad(image, (2, 2, 1, 1))
    shifts = torch.stack([padded[:, y : y + 8, x : x + 16] for y in range(3) for x in range(5)])
    moved = augment(image.repeat(200, 1, 1, 1), ["translation"])
    matches = (moved[:, None] == shifts).flatten(2).all(2)
    assert matches.any(1).all() and matches.any(0).all()


def test_cutout_is_a_box_that_favours_no_side():
    holes = augment(torch.ones(4000, 1, 8, 12), ["cutout"])[:, 0] == 0
    rows, columns = holes.any(2), holes.any(1)
    assert torch.equal(holes, rows[:, :, None] & columns[:, None])
    assert set(rows.sum(1).tolist()) == {2, 3, 4} and set(columns.sum(1).tolist()) == {3, 4, 5, 6}
    share = holes.float().mean(0)
    torch.testing.assert_close(share, share.flip(0, 1), atol=0.04, rtol=0)


def test_mirror_flips_about_half():
    images = torch.rand(400, 3, 4, 5)
    result = augment(images, ["mirror"])
    flipped, same = ((result == x).flatten(1).all(1) for x in (images.flip(3), images))
    assert (flipped ^ same).all() and 170 < flipped.sum() < 230


@pytest.mark.parametrize("kinds", CHOICES)
def test_derivatives_match_finite_differences(kinds):
    images = torch.rand(2, 3, 4, 5, dtype=torch.float64).to(memory_format=torch.channels_last)

    def function(x):
        return seeded(x, kinds).square()

    assert torch.autograd.gradcheck(function, images.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, images, fast_mode=True)


@pytest.mark.parametrize("kinds", CHOICES)
def test_a_penalty_through_it_has_autograd_s_gradients(kinds):
    critic = nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 6)).double()
    real = torch.rand(4, 3, 8, 8, dtype=torch.float64, requires_grad=True)
    (slopes,) = torch.autograd.grad(critic(seeded(real, kinds)).sum(), real, create_graph=True)
    ours = sc.gradient_penalty(lambda x: critic(seeded(x, kinds)), real, kind="r1")
    weights = critic[0].weight, critic[2].weight
    expected = torch.autograd.grad(slopes.square().sum() / 4, weights)
    torch.testing.assert_close(torch.autograd.grad(ours, weights), expected)


def test_the_backward_pass_is_the_same_on_any_number_of_threads():
    images, weights = torch.rand(2, 16, 3, 32, 32)
    threads, gradients = torch.get_num_threads(), []
    try:
        for count in (1, 2, 2):
            torch.set_num_threads(count)
            result = seeded(images.requires_grad_(), KINDS)
            gradients += torch.autograd.grad(result, images, weights)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(gradients[0], gradients[1]) and torch.equal(gradients[1], gradients[2])


def test_bad_input_is_named():
    with pytest.raises(sc.SlopecapError, match=r"colour, translation.*'color'"):
        augment(torch.zeros(1, 3, 4, 4), ["color"])
    with pytest.raises(sc.SlopecapError, match="uint8"):
        augment(torch.zeros(1, 3, 4, 4, dtype=torch.uint8), ["mirror"])
