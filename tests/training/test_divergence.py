import numpy as np
import pytest

from panurge.artifacts.selection import select_trial
from panurge.reports.terminal import render_text
from panurge.results.degeneration import DegenerationRates
from panurge.results.history import DevEvaluation, DevProbeResult, History
from panurge.training import divergence
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.comparison import assert_bit_identical
from tests.support.recipes import make_test_recipe
from tests.support.steno import make_steno_job
from tests.support.training import load_adam_step_counts
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

RECIPE = make_test_recipe(
    max_updates=12_000, freeze_encoder_updates=1000, encoder_warmup_updates=300, warmup_updates=500
)


def make_history(losses, probe_scores=None, degeneration=None, evaluated_updates=()):
    """`probe_scores` and `degeneration` give each dev probe's score and degeneration rates, by update."""
    probes = [
        DevProbeResult(update=update, skill=score, flaws=DegenerationRates(**(degeneration or {}).get(update, {})))
        for update, score in (probe_scores or {}).items()
    ]
    degenerate_updates = {probe.update for probe in probes if probe.flaws.is_degenerate}
    evaluations = [
        DevEvaluation(update=update, scores={"bleu": 0}, degenerate=update in degenerate_updates)
        for update in evaluated_updates
    ]
    return History(losses=losses, gradient_norms=losses, looks=probes, evaluations=evaluations)


@pytest.mark.parametrize(
    ("losses", "probe_scores", "degeneration", "expected_cause"),
    [
        ([2.0] * 1050, {1000: 50, 1050: 20}, {}, "fell from 50 to 20"),
        ([2.0] * 1050, {1000: 22, 1050: 18}, {1050: {"same": 1}}, "the same output"),
        ([2.0] * 1050, {1000: 22, 1050: 18}, {1050: {"looping": 0.7, "empty": 0.25}}, "a looping output"),
        ([3.6] * 1000 + [5.0] * 50, {1000: 10.6, 1050: 9.3}, {}, "the loss rose from 3.6 to 5"),
        ([2.0] * 1000 + [None, 2.0] * 10, {}, {}, "repeatedly spiked"),
    ],
)
def test_collapse_is_detected(losses, probe_scores, degeneration, expected_cause):
    assert expected_cause in divergence.detect_collapse(RECIPE, make_history(losses, probe_scores, degeneration))


@pytest.mark.parametrize(
    ("losses", "probe_scores", "degeneration"),
    [
        pytest.param([1.4] * 1000 + [2.1] * 50, {1000: 20, 1050: 19.5}, {}, id="loss-jump-at-unfreezing"),
        pytest.param([2.0] * 1050, {1000: 17.2, 1050: 11.5}, {}, id="noise-of-a-small-dev-set"),
        pytest.param(
            [3.0] * 1050, {100: 6, 1000: 0, 1050: 0}, {1000: {"empty": 1}, 1050: {"empty": 1}}, id="ctc-blank-phase"
        ),
    ],
)
def test_healthy_training_is_not_a_collapse(losses, probe_scores, degeneration):
    assert divergence.detect_collapse(RECIPE, make_history(losses, probe_scores, degeneration)) is None


def test_model_that_stays_degenerate_is_aborted_early():
    def make_degenerate_history(update_count):
        updates = range(1000, update_count + 1, 1000)
        degeneration = {update: {"same": 1} for update in updates}
        return make_history([3.0] * update_count, dict.fromkeys(updates, 9), degeneration, updates)

    assert divergence.detect_collapse(RECIPE, make_degenerate_history(3000)) is None
    assert "same output" in divergence.detect_collapse(RECIPE, make_degenerate_history(4000))


def test_dev_is_probed_only_after_unfreezing_and_when_the_loss_rises():
    losses = np.random.default_rng(0).normal(2, 0.2, 3000)
    losses[2500:2600] += 2
    history = make_history([])
    for loss in losses:
        history.losses.append(loss)
        if divergence.should_probe_dev(RECIPE, history):
            history.looks.append(DevProbeResult(update=history.update, skill=50, flaws=DegenerationRates()))
    probed_updates = [probe.update for probe in history.looks]
    assert probed_updates == [1000, 1025, 1050, 1100, 1150, 1200, 1300, 1400, 1500, 2520, 2560, 2600]


def test_gradient_norm_limit_resets_at_unfreezing():
    assert divergence.compute_update_limits(RECIPE, make_history([1.5] * 999)).gradient_norm == 15
    assert divergence.compute_update_limits(RECIPE, make_history([1.5] * 1000)).gradient_norm == np.inf


def test_rollback_soon_after_unfreezing_lowers_only_the_encoders_rate():
    rollback = divergence.plan_rollback(RECIPE, make_history([2.0] * 1050, evaluated_updates=[500]), "")
    assert rollback.back_to == 1000
    assert rollback.rates == pytest.approx({"head": 1, "encoder": 0.1})


def test_repeated_rollbacks_halve_the_rate_and_return_only_to_retained_checkpoints():
    probe_scores = {2000: 50, 3000: 52, 4000: 40}
    earlier_history = make_history([2.0] * 4000, probe_scores, evaluated_updates=[2000, 3000, 4000])
    history = make_history([2.0] * 5000, probe_scores, evaluated_updates=[2000, 3000, 4000, 5000])
    while divergence.can_roll_back(RECIPE, history):
        history.interventions.append(divergence.plan_rollback(RECIPE, history, ""))

    targets = [rollback.back_to for rollback in history.rollbacks]
    assert targets == [3000, 2000, 3000]
    assert [rollback.rates["head"] for rollback in history.rollbacks] == [0.5, 0.25, 0.125]
    assert set(targets) <= divergence.select_retained_updates(RECIPE, earlier_history, None)


@pytest.mark.slow
@pytest.mark.parametrize(("zero_stage", "offload_optimizer"), [(0, None), (1, True), (2, None), (3, None)])
def test_spike_on_one_rank_is_skipped_by_all_and_reported(tmp_path, corpus, zero_stage, offload_optimizer):
    settings = {"train.max_updates": 26, "train.effective_batch": 4, "cluster.offload_optimizer": offload_optimizer}
    job = LocalJob(tmp_path, corpus, settings)
    job.run(worker_count=2, zero_stage=zero_stage, worker_setup=faults.inject_loss_spike_at_updates([24]))
    report = job.read_report()
    (intervention,) = report.trials[0].interventions
    assert (intervention.kind, intervention.update) == ("skip", 24)
    assert load_adam_step_counts(job) == {25}
    assert "skipped 1 update: 24 (a spike" in render_text(report)


@pytest.mark.slow
def test_constant_output_is_a_collapse_and_is_never_ranked_best(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"train.max_updates": 100, "train.effective_batch": 2})
    job.run(worker_setup=faults.decode_constant_text())
    assert None not in job.read_history().losses
    report = job.read_report()
    assert report.trials[0].status == "collapsed"
    assert "same output" in report.trials[0].error
    assert report.best_trial is None
    with pytest.raises(InputError, match="has finished successfully"):
        select_trial(job.store, job.name)


@pytest.fixture(scope="module")
def make_collapsing_job(tones, encoder):
    """Return a factory of jobs that learn the tone corpus until the encoder is unfrozen at far too high a rate."""
    settings = {
        "model.reader": {"layers": 1, "heads": 0, "block_kernel": 7, "width": 48, "text_width": 24},
        "model.dropout": 0.0,
        "model.encoder": encoder("whisper", 0.0),
        "model.encoder_layer": 1,
        "train.augment.time_mask": 0.0,
        "train.learning_rate": 1e-2,
        "train.max_updates": 260,
        "train.eval_every_updates": 130,
        "train.schedule": "inverse_sqrt",
        "train.freeze_encoder_updates": 200,
        "train.encoder_learning_rate": 5,
        "train.encoder_warmup_updates": 5,
        "train.tune_encoder_layers": "all",
        "cluster.micro_batch_seconds": 20,
    }
    return lambda directory, overrides=(): make_steno_job(directory, tones, settings | dict(overrides))


@pytest.fixture(scope="module")
def recovered_job(tmp_path_factory, make_collapsing_job):
    job = make_collapsing_job(tmp_path_factory.mktemp("recovered"))
    job.run(zero_stage=0)
    return job


def get_final_character_accuracy(job):
    return 100 - job.read_history().evaluations[-1].scores["cer"]


@pytest.mark.slow
def test_collapse_at_unfreezing_is_rolled_back(recovered_job):
    (rollback,) = recovered_job.read_history().rollbacks
    assert rollback.update <= 225
    assert rollback.back_to == 200
    assert rollback.rates["head"] == 1
    assert recovered_job.read_record().status == "finished"
    assert get_final_character_accuracy(recovered_job) > 30
    assert "rolled back to update 200, with the encoder's" in render_text(recovered_job.read_report())


@pytest.mark.slow
def test_collapse_persists_without_the_guard(tmp_path, recovered_job, make_collapsing_job):
    job = make_collapsing_job(tmp_path, {"train.guard": False})
    job.run(zero_stage=0)
    assert not job.read_record().interventions
    assert get_final_character_accuracy(job) < get_final_character_accuracy(recovered_job) / 3


@pytest.mark.slow
def test_rollback_is_independent_of_kills_and_the_checkpoint_interval(tmp_path, recovered_job, make_collapsing_job):
    job = make_collapsing_job(tmp_path, {"train.checkpoint_every_updates": 11})
    detection_update = recovered_job.read_history().rollbacks[0].update
    # Before the collapse is detected, during the rollback, and after it.
    for update in (detection_update - 1, 201, 240):
        assert KILLED_EXIT_CODE in job.run(zero_stage=0, worker_setup=faults.kill_before_update(update))
    job.run(zero_stage=0)
    assert job.read_history() == recovered_job.read_history()
    assert_bit_identical(job.load_checkpoint().weights, recovered_job.load_checkpoint().weights)


@pytest.mark.slow
def test_trial_ends_with_a_diagnosis_when_rollbacks_do_not_help(tmp_path, make_collapsing_job):
    job = make_collapsing_job(tmp_path, {"train.max_rollbacks": 1})
    job.run(zero_stage=0, worker_setup=faults.zero_head_weights_at_update(150))
    record = job.read_record()
    assert record.status == "collapsed"
    assert record.updates < 210
    assert "1 rollback to lower learning rates did not help" in record.error
    assert job.read_report().best_trial is None
    assert job.run() == [], "a collapsed trial is not trained again"
