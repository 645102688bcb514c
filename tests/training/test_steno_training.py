"""Sténo in the training loop: tuned layers, corpus mixes and stages."""

import json
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import panurge_models
from panurge.artifacts.listing import format_trial_listing
from panurge.evaluation.evaluate import evaluate_system
from panurge.results.records import read_trial
from panurge.results.store_keys import get_scores_prefix
from panurge.training.checkpointing.checkpoints import CheckpointStore
from panurge.training.dataloading.batch_sampler import BatchSampler, MicroBatching
from tests.support import faults
from tests.support.corpora import write_tsv_corpus
from tests.support.encoders import FAMILIES
from tests.support.steno import make_steno_job, pull_model
from tests.support.trials import KILLED_EXIT_CODE

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tuning_settings(gemma):
    return {
        "model.encoder": gemma,
        "model.units": "gemma",
        "train.freeze_encoder_updates": 2,
        "train.max_updates": 6,
        "train.adam_eps": 1e-3,
        "train.checkpoint_every_updates": 2,
        "train.encoder_learning_rate": 1e-3,
    }


@pytest.fixture(scope="module")
def reference_job(tmp_path_factory, corpus, tuning_settings):
    job = make_steno_job(tmp_path_factory.mktemp("reference"), corpus, tuning_settings)
    job.run(zero_stage=0)
    return job


def get_stored_layer_indices(weights):
    return {int(name.split(".")[3]) for name in weights if name.startswith("encoder.")}


def load_best_checkpoint(job, trial_id):
    return CheckpointStore(job.store, trial_id).load_checkpoint(read_trial(job.store, trial_id).best_update)


def assert_reproduces_stored_hypotheses(job, model_directory, corpus):
    prefix = get_scores_prefix(job.trial_id, job.read_report().configurations[0].protocol)
    expected = job.store.read(f"{prefix}/test.hyp").decode().splitlines()
    actual = [row.hypothesis for row in evaluate_system(panurge_models.load(model_directory), corpus).hypotheses]
    assert any(actual), "all hypotheses are empty"
    assert actual == expected


def test_only_the_top_layers_are_trained_and_stored(reference_job, gemma):
    checkpoint = reference_job.load_checkpoint()
    assert get_stored_layer_indices(checkpoint.weights) == {2, 3}
    assert not any(name.endswith("_max") for name in checkpoint.weights)
    pretrained = load_file(gemma / "model.safetensors")
    name = "layers.2.feed_forward1.ffw_layer_1.linear.weight"
    assert not torch.equal(checkpoint.weights[f"encoder.model.{name}"], pretrained[f"audio_tower.{name}"])
    assert checkpoint.optimizer[f"encoder.model.{name}/step"] == 4


@pytest.mark.parametrize(("zero_stage", "resumed_worker_count"), [(0, 1), (1, 2), (2, 1), (3, 2)])
def test_two_workers_with_a_resume_match_one_worker(
    tmp_path, corpus, tuning_settings, reference_job, zero_stage, resumed_worker_count
):
    job = make_steno_job(tmp_path, corpus, tuning_settings)
    assert KILLED_EXIT_CODE in job.run(worker_count=2, zero_stage=zero_stage, worker_setup=faults.kill_before_update(5))
    job.run(worker_count=resumed_worker_count, zero_stage=zero_stage)
    expected_weights = reference_job.load_checkpoint().weights
    torch.testing.assert_close(job.load_checkpoint().weights, expected_weights, atol=1e-5, rtol=0)
    assert job.read_history().gradient_norms == pytest.approx(reference_job.read_history().gradient_norms, rel=1e-4)


def test_masks_and_chunks_apply_from_the_first_update_at_any_micro_batch_size(tmp_path, gemma, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cache"))
    corpus = write_tsv_corpus(tmp_path / "long", 8, 1, 1, max_word_count=30)
    settings = {"model.encoder": gemma, "model.dropout": 0.0, "train.max_updates": 1}

    def compute_first_loss(directory_name, *overrides):
        job = make_steno_job(tmp_path / directory_name, corpus, settings)
        job.run(*overrides)
        return job.read_history().losses[0]

    default_loss = compute_first_loss("default")
    assert len(list((tmp_path / "cache/states").iterdir())) == 2, "only dev and test may be cached"
    assert compute_first_loss("large", "cluster.micro_batch_seconds=99") == pytest.approx(default_loss, rel=1e-6)
    assert compute_first_loss("unchunked", "model.chunked_share=0") != pytest.approx(default_loss, rel=1e-6)
    assert compute_first_loss("unmasked", "train.augment.time_mask=0") != pytest.approx(default_loss, rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_stays_close_to_fp32(tmp_path, corpus, tuning_settings, reference_job, precision):
    job = make_steno_job(tmp_path, corpus, tuning_settings | {"train.precision": precision})
    job.run()
    actual = job.read_history()
    expected = reference_job.read_history()
    assert actual.losses == pytest.approx(expected.losses, rel=2e-2)
    assert actual.gradient_norms == pytest.approx(expected.gradient_norms, rel=5e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_encoder_family_can_replace_gemma(tmp_path, corpus, encoder, family):
    settings = {
        "model.encoder": encoder(family),
        "model.units": "sentencepiece",
        "model.reader.text_width": 64,
        "train.freeze_encoder_updates": 1,
        "train.tune_encoder_layers": 1,
        "train.max_updates": 2,
        "train.learning_rate": 1e-5,
    }
    job = make_steno_job(tmp_path, corpus, settings)
    job.run(zero_stage=3)
    assert job.read_report().succeeded
    assert all(job.read_history().gradient_norms)
    assert_reproduces_stored_hypotheses(job, pull_model(job, tmp_path / "model"), corpus)


def test_pulled_model_has_the_hub_layout_and_standalone_needs_no_hub(tmp_path, corpus, monkeypatch):
    settings = {
        "model.encoder": "openai/whisper-tiny",
        "model.encoder_layer": [0, 2],
        "train.freeze_encoder_updates": 1,
        "train.tune_encoder_layers": 1,
        "train.max_updates": 2,
    }
    job = make_steno_job(tmp_path, corpus, settings)
    job.run()
    model_directory = pull_model(job, tmp_path / "model")
    standalone_directory = pull_model(job, tmp_path / "standalone", standalone=True)

    expected_files = ["README.md", "config.json", "lineage", "model.safetensors", "results.json", "units.json"]
    assert sorted(path.name for path in model_directory.iterdir()) == expected_files
    config = json.loads((model_directory / "config.json").read_text())
    assert config["base_model"] == "openai/whisper-tiny"
    assert config["d_model"] == 16
    assert config["unfrozen_tower_layers"] == [1]
    tensor_names = load_file(model_directory / "model.safetensors").keys()
    assert {"mix_logits", "head.bias", "blocks.0.attn_in.weight", "audio_tower.layers.1.fc1.weight"} < tensor_names
    assert "audio_tower.layers.0.fc1.weight" not in tensor_names
    assert_reproduces_stored_hypotheses(job, model_directory, corpus)

    # A job that starts from the pulled model inherits its tuned layer.
    tuned_name = "encoder.model.layers.1.fc1.weight"
    tuned_weight = job.load_checkpoint().weights[tuned_name]
    next_settings = {"name": "next", "model.init_from": model_directory, "train.freeze_encoder_updates": "always"}
    unset_keys = dict.fromkeys(["model.encoder", "model.encoder_layer", "train.tune_encoder_layers"])
    next_job = make_steno_job(tmp_path, corpus, settings | unset_keys | next_settings)
    next_job.run()
    assert torch.equal(next_job.load_checkpoint().weights[tuned_name], tuned_weight)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_reproduces_stored_hypotheses(job, standalone_directory, corpus)
    standalone_encoder = panurge_models.load(standalone_directory).encoder
    assert torch.equal(standalone_encoder.model.layers[1].fc1.weight.cpu(), tuned_weight)


def test_mix_repeats_a_corpus_with_distinct_masks_and_named_test_sets_are_scored(tmp_path, corpus, gemma):
    other_corpus = write_tsv_corpus(tmp_path / "other", 5, 3, 4, max_word_count=3)
    settings = {
        "model.encoder": gemma,
        "data.dev": other_corpus,
        "data.test": [
            {"path": str(other_corpus), "name": "mine"},
            {"path": str(corpus), "first": 2},
            {"path": str(corpus), "first": 99},
        ],
        "train.augment.time_mask": 0.1,
        "train.effective_batch": 11,
    }
    job = make_steno_job(tmp_path, [str(corpus), {"path": str(other_corpus), "repeat": 3}], settings)
    stage = next(iter(job.make_plan().trials.values())).stage
    mix = stage.dataset.splits["train"]
    sampler = BatchSampler(mix.samples, mix.shards, stage.training_set.rows, stage.recipe, 1, MicroBatching(9))
    batches = [batch for update in sampler.iterate_updates(0, 4) for batch in update.micro_batches]
    use_counts = Counter(stage.dataset.utterances[item.row].audio for batch in batches for item in batch.items)
    assert sorted(use_counts.values()) == [1] * 29 + [3] * 5
    assert len({seed for batch in batches for seed in batch.mask_seeds}) == 44

    job.run()
    trial = job.read_report().trials[0]
    assert list(trial.scores) == ["dev", "mine", "tones-first-2", "tones"]
    assert trial.test == trial.scores["mine"]["wer"]
    model = panurge_models.load(pull_model(job, tmp_path / "model"))
    assert evaluate_system(model, other_corpus, "dev").scores == trial.scores["dev"]
    assert evaluate_system(model, corpus, first=2).scores == trial.scores["tones-first-2"]
    assert [planned.state for planned in job.make_plan("data.test=null").trials.values()] == ["rescored"]


def test_best_checkpoint_has_the_lowest_error_rate(tmp_path, corpus):
    job = make_steno_job(tmp_path, corpus, {"train.max_updates": 3, "train.eval_every_updates": 1})
    job.run(worker_setup=faults.stub_dev_scores({1: 90, 2: 30, 3: 60}, "wer"))
    assert job.read_report().trials[0].best_update == 2


def test_stage_starts_from_the_previous_best_checkpoint_and_is_reused_across_jobs(tmp_path, corpus, tuning_settings):
    extra_corpus = write_tsv_corpus(tmp_path / "extra", 9, 1, 1)
    settings = tuning_settings | {"train.eval_every_updates": 2, "train.freeze_encoder_updates": 1}
    second_stage = {"data": {"corpus": [str(corpus), str(extra_corpus)]}, "train": {"tune_encoder_layers": 3}}
    stages = {"first": {}, "second": second_stage}
    base_job = make_steno_job(tmp_path, corpus, settings | {"stages": stages})
    base_job.run(worker_setup=faults.stub_dev_scores({2: 90, 4: 30, 6: 60}, "wer"))
    first_id, second_id = base_job.make_plan().trials
    second_best = load_best_checkpoint(base_job, second_id)
    assert get_stored_layer_indices(load_best_checkpoint(base_job, first_id).weights) == {2, 3}
    assert get_stored_layer_indices(second_best.weights) == {1, 2, 3}
    assert second_best.history.update == 4

    # The third stage adds layers, and its learning rate is too low to change any weight.
    grown_stage = {
        "model": {"reader": {"layers": 3}},
        "train": {"learning_rate": 1e-12, "freeze_encoder_updates": "always", "max_updates": 2},
    }
    grown_job = make_steno_job(
        tmp_path, corpus, settings | {"name": "large", "stages": stages | {"grown": grown_stage}}
    )
    assert [trial.state for trial in grown_job.make_plan().trials.values()] == ["reused", "reused", "new"]
    assert grown_job.run() == [0]
    grown = grown_job.load_checkpoint()
    assert grown.optimizer["head.mix_logits/step"] == 2
    inherited_weights = {name: grown.weights[name] for name in second_best.weights}
    torch.testing.assert_close(inherited_weights, second_best.weights, atol=1e-9, rtol=0)
    # Equal scores show that the cached states came from the tuned encoder and not from the pretrained one.
    assert grown_job.read_report().trials[0].scores == base_job.read_report().trials[0].scores
    assert_reproduces_stored_hypotheses(base_job, pull_model(grown_job, tmp_path / "grown"), corpus)
    assert "stage=first" in format_trial_listing(grown_job.store, "large")
    first_directory = pull_model(grown_job, tmp_path / "first", trial=first_id)
    assert json.loads((first_directory / "config.json").read_text())["n_layers"] == 1


def test_stages_sample_different_batches_and_none_follows_a_collapse(tmp_path, corpus):
    settings = {
        "train.learning_rate": 1e-12,
        "train.max_updates": 6,
        "model.dropout": 0.0,
        "stages": {"a": {}, "b": {}},
    }
    job = make_steno_job(tmp_path, corpus, settings)
    job.run()
    first_id, second_id = job.make_plan().trials
    first_losses = load_best_checkpoint(job, first_id).history.losses
    assert load_best_checkpoint(job, second_id).history.losses != pytest.approx(first_losses, rel=1e-3)

    shutil.rmtree(job.storage)
    assert job.run(worker_setup=faults.inject_nan_at_updates(range(9))) == [0]
    (trial,) = job.read_report().trials
    assert trial.status == "failed"
    assert f"previous stage, trial {first_id}, has the status collapsed" in trial.error


def test_cached_states_are_keyed_by_the_previous_stages_weights_and_not_its_id(tmp_path, corpus, tuning_settings):
    """Another micro-batch size samples other dropout, so one trial id has different weights in the two stores."""
    stages = {"tuned": {}, "frozen": {"train": {"freeze_encoder_updates": "always"}}}
    settings = tuning_settings | {"stages": stages, "train.encoder_learning_rate": 0.05}
    for seconds in (1, 9):
        job = make_steno_job(tmp_path / str(seconds), corpus, settings | {"cluster.micro_batch_seconds": seconds})
        job.run()
        assert_reproduces_stored_hypotheses(job, pull_model(job, tmp_path / f"model{seconds}"), corpus)
