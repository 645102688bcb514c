import pytest

from panurge.results.history import DevEvaluation, History
from panurge.training.optim.lr_schedule import compute_learning_rates
from tests.support.recipes import make_test_recipe


@pytest.mark.parametrize(
    ("schedule", "expected_rates"),
    [
        ("inverse_sqrt", {50: 0.5, 100: 1, 400: 0.5}),
        ("three_stage", {50: 0.5, 500: 1, 750: 0.05**0.5, 1000: 0.05}),
        ("cosine", {50: 0.5, 100: 1, 550: 0.525, 1000: 0.05}),
    ],
)
def test_head_rate_follows_its_schedule(schedule, expected_rates):
    settings = make_test_recipe(max_updates=1000, learning_rate=1.0, schedule=schedule)
    rates = {update: compute_learning_rates(settings, update)["head"] for update in expected_rates}
    assert rates == pytest.approx(expected_rates)


def test_encoder_rate_warms_up_from_unfreezing_to_its_own_peak():
    settings = make_test_recipe(max_updates=1000, freeze_encoder_updates=200, encoder_warmup_updates=50)
    rates = [compute_learning_rates(settings, update)["encoder"] for update in (200, 201, 250, 1000)]
    assert rates == pytest.approx([0, 3e-5 / 50, 3e-5, 3e-5 / 2])


@pytest.mark.parametrize(("frozen_updates", "expected_last_update"), [("always", 40), (50, 80)])
def test_early_stopping_counts_only_evaluations_after_warmup_and_unfreezing(frozen_updates, expected_last_update):
    settings = make_test_recipe(max_updates=100, warmup_updates=20, freeze_encoder_updates=frozen_updates, patience=2)
    history = History()
    while not history.should_stop(settings):
        history.losses += [1.0] * 10
        history.evaluations.append(DevEvaluation(update=history.update, scores={"bleu": 5}, degenerate=False))
    assert history.update == expected_last_update


def test_lengths_in_epochs_are_converted_to_updates():
    settings = make_test_recipe(max_epochs=3.0, warmup_epochs=0.5, freeze_encoder_epochs=1.0, eval_every_epochs=0.001)
    assert settings.max_updates == 300
    assert settings.warmup_updates == 50
    assert settings.freeze_encoder_updates == 100
    assert settings.eval_every_updates == 1
