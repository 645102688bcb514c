import json
import shutil

import numpy as np
import pytest
import torch

import panurge_models
from panurge.artifacts.export import export_ensemble
from panurge.artifacts.selection import select_trial
from panurge.evaluation.compare import compare_systems
from panurge.evaluation.evaluate import evaluate_system
from panurge_models.errors import InputError
from panurge_models.ops.packed_batch import pack_waveforms
from tests.support.text_models import make_llm_keys
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def pull_ensemble(job, directory):
    export_ensemble(job.store, select_trial(job.store, job.name), directory)
    return directory


@pytest.fixture(scope="module")
def two_seed_job(tmp_path_factory, corpus):
    job = LocalJob(tmp_path_factory.mktemp("seeds"), corpus, {"sweep.seeds": [1, 2]})
    job.run()
    return job


@torch.no_grad()
def compute_step_probabilities(model):
    """Return the token probabilities of two steps, between which the first of two utterances is dropped."""
    assert model.settings.beam_size == 2
    waveforms = pack_waveforms([np.random.default_rng(length).normal(0, 0.1, length) for length in (9000, 5000)])
    inputs = model.head.convert_states(model.model.encode(waveforms))
    with model.head.stepping(*inputs, model.settings) as stepper:
        if hasattr(stepper, "reserve"):
            stepper.reserve(2)
        first_scores = stepper.log_probabilities(None)
        stepper.keep(torch.tensor([1, 1]), torch.tensor([1]))
        second_scores = stepper.log_probabilities(torch.tensor([5, 7]))
    return torch.cat([first_scores, second_scores]).exp()


@pytest.mark.parametrize("shares_encoder", [True, False])
def test_token_probabilities_are_the_mean_over_seeds(
    tmp_path, corpus, two_seed_job, encoder, text_model, shares_encoder
):
    job = two_seed_job
    if not shares_encoder:
        settings = {"model.encoder": encoder(), "train.freeze_encoder_updates": 1, "train.encoder_learning_rate": 1e-2}
        job = LocalJob(tmp_path, corpus, make_llm_keys(text_model()) | settings | {"sweep.seeds": [1, 2]})
        job.run()
    directory = pull_ensemble(job, tmp_path / "ensemble")
    ensemble = panurge_models.load(directory, device="cpu")
    assert ensemble.head.shares_encoder == shares_encoder

    first = compute_step_probabilities(panurge_models.load(directory / "seed-1", device="cpu"))
    second = compute_step_probabilities(panurge_models.load(directory / "seed-2", device="cpu"))
    assert not torch.allclose(first, second)
    torch.testing.assert_close(compute_step_probabilities(ensemble), (first + second) / 2)


def test_ensemble_is_scored_and_compared_as_one_model(tmp_path, corpus, two_seed_job, command):
    job = two_seed_job
    command("pull", job.name, "both", "--ensemble", "--storage", job.storage)
    evaluation = evaluate_system(panurge_models.load(tmp_path / "both"), corpus)
    evaluation.write(tmp_path / "scored")
    comparison = compare_systems(str(tmp_path / "scored"), job.name, (job.store, job.store), None, "chrf")
    assert comparison.a.name.endswith("both")
    assert comparison.a.mean == pytest.approx(evaluation.scores["chrf"])


def test_job_cannot_start_from_an_ensemble(tmp_path, two_seed_job):
    directory = pull_ensemble(two_seed_job, tmp_path / "ensemble")
    with pytest.raises(InputError, match="Start from one of its models"):
        two_seed_job.make_plan("name=next", f"model.init_from={directory}")


def test_ctc_models_cannot_form_an_ensemble(tmp_path, recogniser):
    with pytest.raises(InputError, match="do not decode token by token"):
        pull_ensemble(recogniser, tmp_path / "ensemble")


def test_inconsistent_ensemble_directory_is_rejected(tmp_path, two_seed_job):
    directory = pull_ensemble(two_seed_job, tmp_path / "ensemble")
    (directory / "seed-2/alphabet.json").write_text('["a"]')
    with pytest.raises(InputError, match="another vocabulary"):
        panurge_models.load(directory)

    shutil.rmtree(directory / "seed-2")
    with pytest.raises(InputError, match="has no seed-2"):
        panurge_models.load(directory)

    config_path = directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"members": ["../elsewhere"]}))
    with pytest.raises(InputError, match="damaged"):
        panurge_models.load(directory)
