from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import panurge_models
from panurge.artifacts.garbage_collection import StoreInventory, execute_deletion_plan, plan_removal
from panurge.evaluation.evaluate import evaluate_system
from panurge.results.degeneration import DegenerationRates
from panurge.results.history import DevEvaluation, History
from panurge.results.store_keys import get_average_prefix, get_checkpoints_prefix
from panurge.training.checkpointing import averaging
from panurge.training.checkpointing.checkpoints import CheckpointStore, load_model_weights
from tests.support.recipes import make_test_recipe
from tests.support.steno import pull_model
from tests.support.trials import LocalJob

SETTINGS = {
    "train.max_updates": 6,
    "train.eval_every_updates": 1,
    "train.freeze_encoder_updates": 2,
    "train.average_checkpoints": 3,
    "train.average_of": "last",
    "train.warmup_updates": 1,
}


def stub_average_score(score):
    """Give the average this dev score. After so few updates, the real scores are noise and every output degenerate."""
    score_dev_hypotheses = averaging.score_dev_hypotheses

    def replace_scores(*args):
        return score_dev_hypotheses(*args).model_copy(update={"scores": {"bleu": score, "chrf": score}})

    DegenerationRates.is_degenerate = False
    averaging.score_dev_hypotheses = replace_scores


@pytest.mark.parametrize(("average_of", "expected"), [("best", [[1, 2], [4, 5]]), ("last", [[4, 5], [1, 2]])])
def test_checkpoints_from_before_and_after_unfreezing_are_never_mixed(average_of, expected):
    scores = {1: 5, 2: 9, 3: 1, 4: 7, 5: 3, 6: 50}
    evaluations = [
        DevEvaluation(update=update, scores={"bleu": bleu}, degenerate=update == 6) for update, bleu in scores.items()
    ]
    history = History(losses=[1.0] * 6, evaluations=evaluations)
    settings = make_test_recipe(max_updates=6, freeze_encoder_updates=2, average_checkpoints=2, average_of=average_of)
    assert history.list_averaging_candidates(settings) == expected


@pytest.mark.slow
def test_better_average_is_scored_pulled_and_kept_by_gc(tmp_path, corpus, encoder):
    job = LocalJob(tmp_path, corpus, SETTINGS | {"model.encoder": encoder()})
    job.run(worker_setup=partial(stub_average_score, 99), worker_count=2)
    record = job.read_record()
    assert record.averaged_updates == [4, 5, 6]
    checkpoints = CheckpointStore(job.store, job.trial_id)
    weight_sets = [checkpoints.load_checkpoint(update).weights for update in record.averaged_updates]
    expected = {name: sum(weights[name] for weights in weight_sets) / 3 for name in weight_sets[0]}
    torch.testing.assert_close(load_model_weights(job.store, record), expected)

    execute_deletion_plan(job.store, StoreInventory(job.store).plan_garbage_collection(include_losers=False))
    assert not checkpoints.list_complete_updates()
    model_directory = pull_model(job, tmp_path / "model")
    torch.testing.assert_close(load_file(model_directory / "model.safetensors"), expected)
    assert (
        evaluate_system(panurge_models.load(model_directory), corpus).scores
        == job.read_report().trials[0].scores["test"]
    )
    assert "the average of updates 4, 5, 6" in (model_directory / "README.md").read_text()

    execute_deletion_plan(job.store, plan_removal(StoreInventory(job.store), [job.name], [], False, False))
    assert not job.store.list_keys(get_checkpoints_prefix(job.trial_id))


@pytest.mark.slow
def test_worse_average_is_recorded_and_discarded(tmp_path, corpus, encoder):
    job = LocalJob(tmp_path, corpus, SETTINGS | {"model.encoder": encoder()})
    job.run(worker_setup=partial(stub_average_score, -1))
    record = job.read_record()
    assert record.average.updates == [4, 5, 6]
    assert not record.average.is_kept
    assert record.model_update == record.best_update
    assert not job.store.list_keys(get_average_prefix(job.trial_id))
