"""The comparisons on which the training tests rely must be able to fail."""

import pytest
import torch

from tests.support.comparison import assert_bit_identical, compute_max_difference, compute_relative_error

EXPECTED = {"weight": torch.tensor([3.0, 0.0]), "bias": torch.tensor([4.0])}


def test_differences_cover_every_tensor():
    actual = EXPECTED | {"bias": torch.tensor([3.5])}
    assert compute_max_difference(actual, EXPECTED) == 0.5
    assert compute_relative_error(actual, EXPECTED) == pytest.approx(0.1)


@pytest.mark.parametrize("compare", [compute_max_difference, compute_relative_error])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_nan_on_either_side_is_an_error(compare, shape):
    finite = EXPECTED | {"scale": torch.ones(shape)}
    invalid = EXPECTED | {"scale": torch.full(shape, torch.nan)}
    for actual, expected in ((invalid, finite), (finite, invalid), (invalid, invalid)):
        with pytest.raises(AssertionError, match="scale is not finite"):
            compare(actual, expected)


@pytest.mark.parametrize("compare", [compute_max_difference, compute_relative_error, assert_bit_identical])
@pytest.mark.parametrize(("actual", "expected"), [({"weight": EXPECTED["weight"]}, EXPECTED), ({}, {})])
def test_missing_tensor_or_empty_set_is_an_error(compare, actual, expected):
    with pytest.raises(AssertionError):
        compare(actual, expected)


def test_bit_identity_fails_on_the_smallest_difference():
    assert_bit_identical(EXPECTED, EXPECTED)
    with pytest.raises(AssertionError, match="bias"):
        assert_bit_identical(EXPECTED | {"bias": EXPECTED["bias"].nextafter(torch.tensor(5.0))}, EXPECTED)
