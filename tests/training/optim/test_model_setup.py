"""Activation checkpointing and optimizer offloading."""

import pytest
import torch

from panurge.training.optim.model_setup import prepare_for_training
from panurge_models.masking import Masks
from panurge_models.model import SpeechModel, build_head
from panurge_models.ops.packed_batch import pack_waveforms
from tests.support import faults
from tests.support.comparison import compute_max_difference
from tests.support.encoders import load_test_encoder
from tests.support.steno import make_steno_job
from tests.support.training import STOCHASTIC_SETTINGS, train_job
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(encoder):
    return STOCHASTIC_SETTINGS | {"model.encoder": encoder(), "train.max_updates": 4, "train.freeze_encoder_updates": 1}


@pytest.fixture(scope="module")
def reference_job(tmp_path_factory, corpus, settings):
    return train_job(tmp_path_factory.mktemp("reference"), corpus, settings, zero_stage=0)


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_offloading_and_activation_checkpointing_change_no_weight(
    tmp_path, corpus, settings, reference_job, zero_stage
):
    overrides = {
        "cluster.offload_optimizer": True,
        "cluster.activation_checkpointing": True,
        "train.checkpoint_every_updates": 1,
    }
    job = LocalJob(tmp_path, corpus, settings | overrides)
    assert KILLED_EXIT_CODE in job.run(worker_count=2, zero_stage=zero_stage, worker_setup=faults.kill_before_update(4))
    job.run(worker_count=2, zero_stage=zero_stage)
    assert job.trial_id == reference_job.trial_id
    assert compute_max_difference(job.load_checkpoint().weights, reference_job.load_checkpoint().weights) < 1e-5


def run_forward_backward(stage, encoder_directory, activation_checkpointing):
    """Return the bytes that autograd saved for the backward pass, and the gradients."""
    torch.manual_seed(0)
    head = build_head(stage.configuration.job.model, stage.model_source.encoder, stage.training_set.vocabulary)
    model = SpeechModel(stage.model_source.encoder, load_test_encoder(encoder_directory, "all"), head).train()
    prepare_for_training(model, stage.recipe, activation_checkpointing)
    saved_sizes = []

    def record_size(tensor):
        saved_sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        waveforms = pack_waveforms([torch.randn(32_000).numpy()])
        loss, _ = model(waveforms, stage.dataset.splits["train"].rows[:1], Masks([]), 0)
        loss.backward()
    return sum(saved_sizes), [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("family", ["wavlm", "whisper", "gemma", "pantagruel"])
def test_activation_checkpointing_halves_saved_memory_and_keeps_the_gradients(tmp_path, corpus, encoder, family):
    job = make_steno_job(tmp_path, corpus, {"model.encoder": encoder(family), "train.freeze_encoder_updates": 0})
    (trial,) = job.make_plan().trials.values()
    full_bytes, expected_gradients = run_forward_backward(trial.stage, encoder(family), False)
    reduced_bytes, gradients = run_forward_backward(trial.stage, encoder(family), True)
    assert reduced_bytes < full_bytes / 2
    torch.testing.assert_close(gradients, expected_gradients)
