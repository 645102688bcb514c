import numpy as np
import pytest
from scipy import stats

from panurge.results.sentence_counts import compute_jackknife_scores
from panurge.results.significance import ScoreSample, compute_difference, compute_mean_interval, pool_seed_variance
from tests.support.sweeps import simulate_significance_rate, simulate_talk_sweeps


def make_sample(scores, test_noise=0.0, trial_ids=None, **fields):
    noise = np.random.default_rng(len(str(scores))).normal(0, test_noise / 1000**0.5, 1000)
    return ScoreSample(
        trial_ids or (str(scores),), np.array(scores, float), np.array(scores)[:, None] + noise, 999, **fields
    )


def compare_samples(first, second, *others, pair_count=1):
    return compute_difference(first, second, pool_seed_variance([first, second, *others]), pair_count)


@pytest.mark.parametrize("deviations", [[1, 1], [1] * 8, [3, 1], [10, 1]])
@pytest.mark.slow
def test_false_positive_rate_of_equal_configurations_is_bounded(deviations):
    sweep_count = 8000 // len(deviations)
    assert simulate_significance_rate(sweep_count, [25] * len(deviations), seed_deviation=deviations) <= 0.065


@pytest.mark.parametrize(("talk_deviation", "size_sigma"), [(2, 0), (3, 0), (3, 1)])
@pytest.mark.slow
def test_false_positive_rate_of_systems_equal_over_talks_is_bounded(talk_deviation, size_sigma):
    assert simulate_talk_sweeps(600, talk_deviation, size_sigma=size_sigma) <= 0.07


@pytest.mark.parametrize("cluster_count", [10, 100])
@pytest.mark.slow
def test_gap_of_four_is_detected(cluster_count):
    assert simulate_significance_rate(2000, [25, 29], cluster_count=cluster_count) >= 0.8


def test_without_seed_noise_it_matches_a_paired_t_test_over_equal_talks():
    error_counts = np.random.default_rng(0).integers(10, 40, (2, 8))
    samples = []
    for index, errors in enumerate(error_counts):
        jackknife = compute_jackknife_scores("wer", np.stack([errors, np.full(8, 100)], axis=1), np.arange(8))
        samples.append(ScoreSample((str(index),), np.full(2, errors.mean()), np.stack([jackknife] * 2), 7))
    assert compare_samples(*samples).p == pytest.approx(stats.ttest_rel(*error_counts).pvalue)


def test_without_test_noise_and_with_similar_variances_it_matches_a_t_test():
    first = [26.12, 24.78, 23.84]
    second = [21.8, 23.7, 22.4]
    actual = compare_samples(make_sample(first), make_sample(second))
    expected = stats.ttest_ind(first, second)
    assert actual.p == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(expected.confidence_interval())


def test_mean_interval_is_a_t_interval_clipped_to_the_range_of_the_metric():
    scores = [26.12, 24.78, 23.84]
    assert compute_mean_interval(scores, "bleu") == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval())
    assert compute_mean_interval([1, 99], "bleu") == (0, 100)
    assert compute_mean_interval([1, 99], "wer")[1] > 100


def test_test_set_noise_and_more_pairs_each_widen_the_interval():
    first = [30, 30.1, 30.2]
    second = [29, 29.1, 29.2]
    uncorrected = compare_samples(make_sample(first), make_sample(second))
    assert uncorrected.is_significant
    assert not compare_samples(make_sample(first, test_noise=1), make_sample(second)).is_significant
    assert compare_samples(make_sample(first), make_sample(second), pair_count=28).p == pytest.approx(
        28 * uncorrected.p
    )


def test_one_seed_each_gives_no_p_value_unless_other_configurations_estimate_the_variance():
    assert compare_samples(make_sample([30]), make_sample([10])).p is None
    assert compare_samples(make_sample([30]), make_sample([10]), make_sample([20, 21, 22])).is_significant


def test_collapse_widens_only_its_own_interval():
    leader = make_sample([30, 30.5, 31])
    close = make_sample([26, 26.5, 27])
    collapsed = make_sample([1, 29, 30], has_collapse=True)
    assert compare_samples(close, leader, collapsed) == compare_samples(close, leader)
    assert compare_samples(close, leader).is_significant
    assert not compare_samples(collapsed, leader, close).is_significant


def test_much_noisier_configuration_uses_its_own_variance_as_in_welchs_test():
    stable = [20.0, 20.2, 20.4]
    noisy = [24, 27, 30]
    assert compare_samples(make_sample(stable), make_sample(noisy)).p == pytest.approx(
        stats.ttest_ind(stable, noisy, equal_var=False).pvalue
    )


def test_two_decodings_of_the_same_trials_are_paired_and_add_no_seeds():
    wide_beam = make_sample([20.5, 25.6, 30.4], trial_ids=("t",))
    narrow_beam = make_sample([20, 25, 30], trial_ids=("t",))
    assert compare_samples(wide_beam, narrow_beam).p == pytest.approx(
        stats.ttest_rel(wide_beam.scores, narrow_beam.scores).pvalue
    )
    assert pool_seed_variance([wide_beam, narrow_beam]).degrees_of_freedom == 2


def test_suggested_seed_count_is_the_minimum_that_reaches_significance():
    def compare_at(seed_count):
        deviations = stats.zscore(np.arange(seed_count), ddof=1)
        return compare_samples(make_sample((26 + deviations).tolist()), make_sample((25 + deviations).tolist()))

    suggested_count = 3 + compare_at(3).more_seeds
    assert compare_at(suggested_count).is_significant
    assert not compare_at(suggested_count - 1).is_significant


def test_no_seed_count_is_suggested_if_test_set_noise_dominates():
    assert compare_samples(make_sample([25, 26, 27], test_noise=1), make_sample([24, 25, 26])).more_seeds is None


@pytest.mark.parametrize(("other_score", "expected_p"), [(100, 1), (0, 0)])
def test_identical_seeds_cause_no_division_by_zero(other_score, expected_p):
    other = make_sample([other_score] * 2, trial_ids=("other",))
    assert compare_samples(make_sample([100, 100]), other).p == expected_p
