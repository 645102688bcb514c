"""Compares sets of named tensors. A NaN in either set is an error, never a difference of zero."""

import torch


def _check_same_names(actual, expected):
    assert expected, "there are no tensors to compare"
    assert actual.keys() == expected.keys()


def _compute_differences(actual, expected):
    _check_same_names(actual, expected)
    differences = []
    for name in expected:
        # The Gemma encoder's clipping bounds are scalars that may be infinite.
        is_same_bound = expected[name].ndim == 0 and torch.equal(actual[name], expected[name])
        difference = torch.zeros(1) if is_same_bound else (actual[name] - expected[name]).flatten()
        assert difference.isfinite().all(), f"{name} is not finite"
        differences.append(difference)
    return torch.cat(differences)


def compute_max_difference(actual, expected):
    return float(_compute_differences(actual, expected).abs().max())


def compute_relative_error(actual, expected):
    difference_norm = _compute_differences(actual, expected).norm()
    return float(difference_norm / torch.cat([tensor.flatten() for tensor in expected.values()]).norm())


def assert_bit_identical(actual, expected):
    _check_same_names(actual, expected)
    differing_names = [name for name in expected if not torch.equal(actual[name], expected[name])]
    assert not differing_names, f"these tensors differ: {differing_names}"
