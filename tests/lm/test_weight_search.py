from panurge.lm.tune import LmWeights, search_weights


def test_search_weights_dev_sets_equally_and_can_leave_its_initial_grid():
    def compute_error_rates(points):
        return [[(point.beta - 2) ** 2 + (point.alpha - 0.4) ** 2, (point.beta - 6) ** 2] for point in points]

    (best, _), *_ = search_weights(compute_error_rates, LmWeights(0.4, 2.0, 10.0))
    assert best.alpha == 0.4
    assert best.beta == 4.0
