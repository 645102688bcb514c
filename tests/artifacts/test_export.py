import json
import shutil

import pytest
import torch

import panurge_models
from panurge.artifacts.selection import select_trial
from panurge.results.store_keys import get_checkpoint_prefix
from panurge.storage.base import StoreError
from panurge_models.errors import InputError
from tests.support.outputs import decode_test_split, read_stored_hypotheses
from tests.support.steno import pull_model
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("frozen_updates", ["always", 1])
@pytest.mark.parametrize("family", ["wav2vec2", "whisper", "gemma", "pantagruel"])
def test_a_pulled_model_needs_neither_store_nor_encoder(tmp_path, corpus, encoder, monkeypatch, family, frozen_updates):
    settings = {
        "model.encoder": shutil.copytree(encoder(family), tmp_path / "job/encoder"),
        "model.encoder_layer": [0, 1],
        "model.trust_remote_code": True if frozen_updates == "always" else None,
        "train.freeze_encoder_updates": frozen_updates,
        "train.max_updates": 2,
    }
    job = LocalJob(tmp_path / "job", corpus, settings)
    job.run()
    directory = pull_model(job, tmp_path / "model")
    expected_hypotheses = read_stored_hypotheses(job)
    expected_weights = job.load_checkpoint().weights
    shutil.rmtree(tmp_path / "job")
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "empty"))

    assert decode_test_split(directory, corpus) == expected_hypotheses
    actual_weights = panurge_models.load(directory).model.state_dict()
    assert all(torch.equal(actual_weights[name], tensor) for name, tensor in expected_weights.items())
    if family == "pantagruel":
        assert list(directory.rglob("*.py")), "the model must include the file that raises if it is imported"
        assert decode_test_split(directory, corpus, trust_remote_code=True) == expected_hypotheses


def test_a_frozen_hub_encoder_is_referenced_and_only_standalone_includes_it(tmp_path, corpus, monkeypatch):
    settings = {
        "model.encoder": "openai/whisper-tiny",
        "model.encoder_layer": 1,
        "train.freeze_encoder_updates": "always",
    }
    job = LocalJob(tmp_path, corpus, settings)
    job.run()
    expected_hypotheses = read_stored_hypotheses(job)
    default_directory = pull_model(job, tmp_path / "default")
    standalone_directory = pull_model(job, tmp_path / "standalone", standalone=True)
    config_path = default_directory / "config.json"
    assert len(json.loads(config_path.read_text())["encoder"]["revision"]) == 40
    assert config_path.stat().st_size < 20_000
    assert (default_directory / "model.safetensors").stat().st_size < 1e6
    assert decode_test_split(default_directory, corpus) == expected_hypotheses

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert decode_test_split(standalone_directory, corpus) == expected_hypotheses
    with pytest.raises(InputError, match="could not be downloaded from the Hub"):
        panurge_models.load(default_directory)


@pytest.fixture(scope="module")
def sweep_job(tmp_path_factory, corpus, encoder):
    settings = {
        "model.encoder": encoder(),
        "train.max_updates": 30,
        "train.freeze_encoder_updates": 25,
        "sweep.space": {"model.dropout": [0.0, 0.2]},
    }
    job = LocalJob(tmp_path_factory.mktemp("sweep"), corpus, settings)
    job.run()
    return job


def test_where_and_trial_select_a_model_other_than_the_best(sweep_job):
    report = sweep_job.read_report()
    runner_up = report.configurations[1]
    expected_id = runner_up.trials[0].id
    condition = f"model.dropout={runner_up.settings['model.dropout']}"
    assert expected_id != report.best_trial
    assert select_trial(sweep_job.store, sweep_job.name, where=[condition]).trial.id == expected_id
    assert select_trial(sweep_job.store, sweep_job.name, expected_id).trial.id == expected_id
    with pytest.raises(InputError, match="No configuration"):
        select_trial(sweep_job.store, sweep_job.name, where=["model.dropout=0.9"])


def test_pull_fills_an_empty_directory_and_overwrites_nothing(sweep_job, tmp_path):
    assert (pull_model(sweep_job, tmp_path) / "config.json").is_file()
    with pytest.raises(InputError, match="not an empty directory"):
        pull_model(sweep_job, tmp_path)


def test_pull_leaves_no_file_of_a_damaged_model(sweep_job, tmp_path):
    storage = shutil.copytree(sweep_job.storage, tmp_path / "job/runs")
    job = LocalJob(tmp_path / "job", "unused", {"storage": storage})
    job.store.write(f"{get_checkpoint_prefix(job.trial_id, 30)}/model.safetensors", b"damaged")
    with pytest.raises(StoreError, match="checksum"):
        pull_model(job, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["job"]


def test_init_from_inherits_the_model_and_resets_the_optimizer(sweep_job, tmp_path, corpus):
    model_directory = pull_model(sweep_job, tmp_path / "model")
    inherited_keys = [
        "model.kind",
        "model.encoder",
        "model.decoder.layers",
        "model.decoder.heads",
        "model.decoder.width",
    ]
    settings = dict.fromkeys(inherited_keys) | {
        "name": "next",
        "storage": shutil.copytree(sweep_job.storage, tmp_path / "runs"),
        "train.learning_rate": 1e-9,
        "train.encoder_learning_rate": 1e-9,
    }
    job = LocalJob(tmp_path, corpus, settings)
    overrides = [f"model.init_from={source}" for source in (sweep_job.name, sweep_job.trial_id, model_directory)]
    assert len({trial_id for override in overrides for trial_id in job.make_plan(override).trials}) == 1

    job.run(overrides[0], "train.freeze_encoder_updates=2")
    checkpoint = job.load_checkpoint()
    torch.testing.assert_close(checkpoint.weights, sweep_job.load_checkpoint().weights, atol=1e-6, rtol=0)
    assert checkpoint.optimizer["head.embedding/step"] == 4
    assert decode_test_split(pull_model(job, tmp_path / "second"), corpus) == read_stored_hypotheses(sweep_job)
    with pytest.raises(InputError, match="differs from the model that init_from names"):
        job.make_plan(overrides[0], "model.decoder.layers=3")
