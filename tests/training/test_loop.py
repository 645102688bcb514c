"""Unfreezing, skipped updates and filtered utterances, in the real loop."""

import numpy as np
import pytest
import torch

from panurge.results.store_keys import get_scores_prefix
from panurge.runner.plan_summary import collect_plan_notes
from panurge_models.model import select_encoder_weights
from tests.support import faults
from tests.support.corpora import add_clip, synthesize_speech, write_tsv_corpus
from tests.support.encoders import load_test_encoder
from tests.support.training import load_adam_step_counts, train_job
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def test_encoder_is_unchanged_until_unfreezing_and_trains_after(tmp_path, corpus, encoder):
    settings = {"model.encoder": encoder(), "train.freeze_encoder_updates": 3, "train.encoder_learning_rate": 1e-3}
    job = LocalJob(tmp_path, corpus, settings)
    job.run(worker_count=2, worker_setup=faults.kill_before_update(4))
    frozen_checkpoint = job.load_checkpoint()
    assert frozen_checkpoint.history.update == 3
    assert not any(name.startswith("encoder") for name in frozen_checkpoint.weights)

    job.run(worker_count=2)
    weights = job.load_checkpoint().weights
    pretrained = load_test_encoder(encoder()).state_dict()
    changes = {name: (weights[f"encoder.{name}"] - tensor).abs().max() for name, tensor in pretrained.items()}
    unchanged_names = {name for name, change in changes.items() if not change}
    assert unchanged_names == {
        name for name in pretrained if "feature_extractor" in name or "masked_spec_embed" in name
    }
    # The first step of Adam moves a weight by at most the learning rate.
    assert torch.stack(list(changes.values())).max() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize("tuned_layer_count", [1, 2])
def test_pantagruel_unfreezes_its_top_layers_during_training(tmp_path, corpus, encoder, tuned_layer_count):
    """The second tuned layer is a prenet block. Without masks, training starts from the cached lower layers."""
    settings = {
        "model.encoder": encoder("pantagruel"),
        "train.tune_encoder_layers": tuned_layer_count,
        "train.freeze_encoder_updates": 2,
        "train.encoder_learning_rate": 1e-3,
        "train.augment.time_mask": 0.0,
    }
    job = train_job(tmp_path, corpus, settings)
    assert job.read_report().succeeded
    assert None not in job.read_history().losses

    pretrained = load_test_encoder(encoder("pantagruel")).state_dict()
    prefixes = ("model.blocks.0.", "model.modality_encoders.AUDIO.context_encoder.blocks.0.")[:tuned_layer_count]
    expected_names = {name for name in pretrained if name.startswith(prefixes)}
    assert expected_names
    checkpoint = job.load_checkpoint()
    assert select_encoder_weights(checkpoint.weights).keys() == {f"encoder.{name}" for name in expected_names}
    for name in expected_names:
        assert checkpoint.optimizer[f"encoder.{name}/step"] == 2
        assert not torch.equal(checkpoint.weights[f"encoder.{name}"], pretrained[name]), name


@pytest.mark.parametrize("zero_stage", range(4))
def test_non_finite_update_on_one_rank_is_skipped_by_all(tmp_path, corpus, zero_stage):
    job = LocalJob(tmp_path, corpus, {"train.max_updates": 3, "train.eval_every_updates": 1})
    job.run(worker_count=2, zero_stage=zero_stage, worker_setup=faults.inject_nan_at_updates([2]))
    assert [loss is None for loss in job.read_history().losses] == [False, True, False]
    assert all(tensor.isfinite().all() for tensor in job.load_checkpoint().weights.values())
    assert load_adam_step_counts(job) == {2}


def test_untrainable_utterances_are_reported_and_scored_splits_keep_theirs(tmp_path, encoder):
    corpus = write_tsv_corpus(tmp_path / "tones", 8, 2, 2)
    rng = np.random.default_rng(0)
    for sample_count in (0, 100, 399):
        for split in ("train", "dev"):
            add_clip(corpus, split, f"short{sample_count}", np.zeros(sample_count))
    add_clip(corpus, "train", "rushed", synthesize_speech(["un"], rng), transcript="un deux trois quatre cinq six")
    for split in ("train", "test"):
        add_clip(corpus, split, "long", synthesize_speech(["un"] * 30, rng))
    settings = {"model.encoder": encoder(), "model.ctc_weight": 0.3, "data.max_seconds": 2, "train.effective_batch": 4}
    job = LocalJob(tmp_path, corpus, settings)

    plan_notes = "\n".join(collect_plan_notes(job.make_plan()))
    assert "3 shorter than 0.1 s: short0 (train.tsv:10), short100 (train.tsv:11), short399" in plan_notes
    assert "1 with more CTC labels than frames: rushed" in plan_notes
    assert "1 longer than 2 s: long" in plan_notes
    assert "3 in dev too short to encode: short0" in plan_notes

    job.run()
    assert None not in job.read_history().losses
    prefix = get_scores_prefix(job.trial_id, job.read_report().configurations[0].protocol)
    assert job.store.read(f"{prefix}/dev.hyp").count(b"\n") == 5
    assert job.store.read(f"{prefix}/test.hyp").count(b"\n") == 3
