import pytest

from panurge.results.history import DevEvaluation, History
from panurge.sweep.successive_halving import TrialSchedule, compute_halving_rungs
from tests.support.recipes import make_test_recipe


def make_schedule(update_seconds=1, max_updates=1000, **train_settings):
    return TrialSchedule(make_test_recipe(max_updates=max_updates, **train_settings), update_seconds)


@pytest.mark.parametrize(
    ("train_settings", "expected_rungs"),
    [
        ({"freeze_encoder_updates": "always"}, [200, 400]),
        ({"freeze_encoder_updates": 450, "encoder_warmup_updates": 120}, [600, 800]),
        ({"freeze_encoder_updates": 299, "encoder_warmup_updates": 0}, [400, 600]),
        ({"freeze_encoder_updates": 900}, []),
    ],
)
def test_rungs_come_after_the_latest_unfreezing_has_taken_effect(train_settings, expected_rungs):
    schedules = [make_schedule(freeze_encoder_updates="always"), make_schedule(**train_settings)]
    assert compute_halving_rungs(schedules, configuration_count=12, factor=3, finalist_count=3) == expected_rungs


def test_different_batch_sizes_pause_after_equal_audio():
    small_batches = make_schedule(update_seconds=1, max_updates=4000, eval_every_updates=250)
    large_batches = make_schedule(update_seconds=4, eval_every_updates=250)
    rung = compute_halving_rungs([small_batches, large_batches], configuration_count=4, factor=2, finalist_count=2)[0]
    assert small_batches.compute_pause_update(rung) == 2000
    assert large_batches.compute_pause_update(rung) == 500


def test_score_at_a_rung_interpolates_the_best_score_so_far():
    schedule = make_schedule(update_seconds=4, eval_every_updates=250)
    evaluations = [
        DevEvaluation(update=update, scores={"bleu": score}, degenerate=False)
        for update, score in ((250, 4), (500, 8), (750, 2))
    ]
    history = History(losses=[1.0] * 750, evaluations=evaluations)
    assert schedule.compute_pause_update(1500) == 500
    assert schedule.interpolate_best_scores(history, 1500)[0] == 6
    assert schedule.interpolate_best_scores(history, 3000)[0] == 8
