"""The job determines the model. The worker count, the ZeRO stage and interruptions change only the speed."""

from typing import NamedTuple

import pytest
import torch

from panurge.training.dataloading.batch_sampler import BatchSampler, MicroBatching
from panurge.training.optim.lr_schedule import compute_learning_rates
from panurge_models.masking import Masks
from panurge_models.model import SpeechModel, build_head
from panurge_models.ops.packed_batch import pack_waveforms
from tests.support import faults
from tests.support.comparison import compute_max_difference, compute_relative_error
from tests.support.corpora import write_tsv_corpus
from tests.support.encoders import FAMILIES, load_test_encoder
from tests.support.training import (
    DETERMINISTIC_SETTINGS,
    SINGLE_UPDATE_SETTINGS,
    STOCHASTIC_SETTINGS,
    load_gradients,
    train_job,
)
from tests.support.trials import KILLED_EXIT_CODE, LocalJob

pytestmark = pytest.mark.slow

# Each worker count with each ZeRO stage. The first is the reference.
CLUSTERS = [(worker_count, zero_stage) for worker_count in (1, 2) for zero_stage in range(4)]
TWO_PHASE_SETTINGS = {"train.max_updates": 20, "train.freeze_encoder_updates": 7, "train.checkpoint_every_updates": 4}


def compute_weight_difference(actual_job, expected_job):
    return compute_max_difference(actual_job.load_checkpoint().weights, expected_job.load_checkpoint().weights)


def compute_gradient_error(actual_job, expected_job):
    return compute_relative_error(load_gradients(actual_job), load_gradients(expected_job))


def assert_same_training_state(actual_job, expected_job):
    actual = actual_job.load_checkpoint()
    expected = expected_job.load_checkpoint()
    assert compute_max_difference(actual.weights, expected.weights) == 0
    assert compute_max_difference(actual.optimizer, expected.optimizer) == 0
    assert actual_job.read_history() == expected_job.read_history()


def run_until_killed(job, update, **run_options):
    assert KILLED_EXIT_CODE in job.run(worker_setup=faults.kill_before_update(update), **run_options)


@pytest.fixture(scope="module")
def single_update_settings(encoder):
    return STOCHASTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | {"model.encoder": encoder()}


@pytest.fixture(scope="module")
def two_phase_settings(encoder):
    return STOCHASTIC_SETTINGS | TWO_PHASE_SETTINGS | {"model.encoder": encoder()}


@pytest.fixture(scope="module")
def single_update_job(tmp_path_factory, corpus, single_update_settings):
    return train_job(tmp_path_factory.mktemp("single_update"), corpus, single_update_settings, zero_stage=0)


@pytest.fixture(scope="module")
def uninterrupted_job(tmp_path_factory, corpus, two_phase_settings):
    return train_job(tmp_path_factory.mktemp("uninterrupted"), corpus, two_phase_settings, zero_stage=0)


@pytest.mark.parametrize(("worker_count", "zero_stage"), CLUSTERS[1:])
def test_gradients_do_not_depend_on_the_cluster(
    tmp_path, corpus, single_update_settings, single_update_job, worker_count, zero_stage, record_property
):
    job = train_job(tmp_path, corpus, single_update_settings, worker_count=worker_count, zero_stage=zero_stage)
    error = compute_gradient_error(job, single_update_job)
    record_property("error", error)
    assert error < 1e-5
    actual = job.read_history()
    expected = single_update_job.read_history()
    assert actual.gradient_norms == pytest.approx(expected.gradient_norms, rel=1e-5)
    assert actual.losses == pytest.approx(expected.losses, rel=1e-5)


@pytest.mark.parametrize("override", ["model.dropout=0", "train.augment.time_mask=0.1", "train.augment.speeds=[1]"])
def test_each_source_of_randomness_affects_the_gradients(
    tmp_path, corpus, single_update_settings, single_update_job, override
):
    """Otherwise the other tests would not show that it is reproduced."""
    job = LocalJob(tmp_path, corpus, single_update_settings)
    job.run(override)
    assert compute_gradient_error(job, single_update_job) > 1e-2


@pytest.mark.parametrize(("worker_count", "zero_stage"), CLUSTERS)
def test_resuming_on_another_worker_count_gives_the_same_weights(
    tmp_path, corpus, two_phase_settings, uninterrupted_job, worker_count, zero_stage, record_property
):
    other_worker_count = 2 if worker_count == 1 else 1
    job = LocalJob(tmp_path, corpus, two_phase_settings)
    run_until_killed(job, 6, worker_count=worker_count, zero_stage=zero_stage)
    run_until_killed(job, 14, worker_count=other_worker_count, zero_stage=zero_stage)
    assert job.load_checkpoint().history.update == 12
    job.run(worker_count=worker_count, zero_stage=zero_stage)

    error = compute_weight_difference(job, uninterrupted_job)
    record_property("error", error)
    assert error < 1e-5
    assert job.read_history().gradient_norms == pytest.approx(uninterrupted_job.read_history().gradient_norms, rel=1e-4)


@pytest.mark.parametrize("worker_count", [1, 2])
def test_queuing_the_next_passes_early_is_bit_identical(on_a_cpu, tmp_path, corpus, two_phase_settings, worker_count):
    """Timed checkpoints are taken while the next update's gradients exist."""
    settings = two_phase_settings | {"train.max_updates": 14, "train.checkpoint_every_minutes": 1e-6}

    def train_with_log(name, is_asynchronous):
        worker_setup = faults.log_prequeued_passes(tmp_path / f"{name}.log", is_asynchronous)
        return train_job(
            tmp_path / name, corpus, settings, worker_count=worker_count, zero_stage=0, worker_setup=worker_setup
        )

    expected = train_with_log("serial", is_asynchronous=False)
    actual = train_with_log("prequeued", is_asynchronous=True)
    # All updates but the first, and those that follow the scheduled checkpoints of updates 4, 7, 8 and 12.
    assert (tmp_path / "prequeued.log").read_text().count("1") == 9 * worker_count
    assert actual.read_history().losses[2] is None
    assert_same_training_state(actual, expected)


@pytest.mark.parametrize("zero_stage", [1, 3])
def test_checkpoint_of_two_workers_resumes_on_three_at_another_zero_stage(
    tmp_path, corpus, two_phase_settings, uninterrupted_job, zero_stage
):
    job = LocalJob(tmp_path, corpus, two_phase_settings)
    run_until_killed(job, 14, worker_count=2, zero_stage=2)
    job.run(worker_count=3, zero_stage=zero_stage)
    assert compute_weight_difference(job, uninterrupted_job) < 1e-5


@pytest.mark.parametrize(("worker_count", "zero_stage"), [(1, 0), (2, 1), (2, 2), (2, 3)])
def test_resuming_on_the_same_cluster_is_bit_identical(
    on_a_cpu, tmp_path, corpus, two_phase_settings, worker_count, zero_stage
):
    """Each kill comes while the next update is being read. On a GPU, sums have no fixed order."""
    settings = two_phase_settings | {"train.adam_eps": None, "train.max_updates": 14}
    cluster = {"worker_count": worker_count, "zero_stage": zero_stage}
    expected = train_job(tmp_path / "uninterrupted", corpus, settings, **cluster)
    job = LocalJob(tmp_path / "interrupted", corpus, settings)
    run_until_killed(job, 6, **cluster)
    run_until_killed(job, 13, **cluster)
    job.run(**cluster)
    assert_same_training_state(job, expected)


class ReferenceResult(NamedTuple):
    weights: dict
    losses: list
    last_gradients: dict


def train_with_plain_pytorch(job, encoder_directory):
    """Train the job's first trial with a textbook loop, in which each update is a single batch."""
    plan = job.make_plan()
    trial = next(iter(plan.trials.values()))
    stage = trial.stage
    recipe = stage.recipe
    split = plan.dataset.splits["train"]
    torch.manual_seed(trial.record.seed)
    head = build_head(stage.configuration.job.model, stage.model_source.encoder, stage.training_set.vocabulary)
    model = SpeechModel(stage.model_source.encoder, load_test_encoder(encoder_directory, "all"), head).train()
    groups = [
        {"params": [parameter], "part": name.split(".")[0], "weight_decay": 0.01 if parameter.ndim > 1 else 0}
        for name, parameter in model.named_parameters()
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=recipe.adam_eps)
    sampler = BatchSampler(
        split.samples, split.shards, stage.training_set.rows, recipe, trial.record.seed, MicroBatching(1e6)
    )

    losses = []
    for update in sampler.iterate_updates(0, recipe.max_updates):
        rows = [item.row for batch in update.micro_batches for item in batch.items]
        model.encoder.requires_grad_(update.number > recipe.freeze_encoder_updates)
        for group in adam.param_groups:
            group["lr"] = compute_learning_rates(recipe, update.number)[group["part"]]
        adam.zero_grad()
        waveforms = pack_waveforms([split.read_waveform(row) for row in rows])
        loss, count = model(waveforms, [split.rows[row] for row in rows], Masks([]), 0.1)
        (loss / count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
        adam.step()
        losses.append(loss.item() / count)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return ReferenceResult(model.state_dict(), losses, gradients)


@pytest.fixture(scope="module")
def deterministic_settings(encoder):
    return DETERMINISTIC_SETTINGS | TWO_PHASE_SETTINGS | {"model.encoder": encoder("wav2vec2", 0.0)}


@pytest.fixture(scope="module")
def plain_pytorch_result(tmp_path_factory, corpus, deterministic_settings):
    job = LocalJob(tmp_path_factory.mktemp("plain_pytorch"), corpus, deterministic_settings)
    return train_with_plain_pytorch(job, deterministic_settings["model.encoder"])


@pytest.mark.parametrize(("worker_count", "zero_stage"), CLUSTERS)
def test_weights_match_plain_pytorch_without_dropout(
    tmp_path, corpus, deterministic_settings, plain_pytorch_result, worker_count, zero_stage, record_property
):
    job = train_job(tmp_path, corpus, deterministic_settings, worker_count=worker_count, zero_stage=zero_stage)
    error = compute_max_difference(job.load_checkpoint().weights, plain_pytorch_result.weights)
    record_property("error", error)
    assert error < 1e-5
    history = job.read_history()
    assert history.losses == pytest.approx(plain_pytorch_result.losses, rel=1e-5)
    assert max(history.gradient_norms) > 1, "clipping was never exercised"


@pytest.mark.parametrize(("worker_count", "micro_batch_seconds"), [(1, 100), (1, 8), (1, 0.1), (2, 8)])
def test_gradient_of_unequal_targets_does_not_depend_on_the_micro_batch_size(
    tmp_path, encoder, device, worker_count, micro_batch_seconds
):
    corpus = write_tsv_corpus(tmp_path / "long", 8, 1, 1, max_word_count=59)
    encoder_directory = encoder("wav2vec2", 0.0)
    overrides = {"model.encoder": encoder_directory, "cluster.micro_batch_seconds": micro_batch_seconds}
    settings = DETERMINISTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | overrides
    job = train_job(tmp_path, corpus, settings, worker_count=worker_count, zero_stage=2)
    expected = train_with_plain_pytorch(job, encoder_directory)
    # The reference runs on a CPU, whose CTC loss rounds differently from a GPU's.
    tolerance = 1e-5 if device.type == "cpu" else 3e-5
    assert compute_relative_error(load_gradients(job), expected.last_gradients) < tolerance
    assert job.read_history().losses == pytest.approx(expected.losses, rel=1e-5)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_every_encoder_family_trains_identically_under_zero3(tmp_path, corpus, encoder, family):
    """The configs of these encoders enable layer-drop, which would differ between ranks."""
    settings = STOCHASTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | {"model.encoder": encoder(family), "train.max_updates": 3}
    expected = train_job(tmp_path / "single", corpus, settings, zero_stage=0)
    actual = train_job(tmp_path / "sharded", corpus, settings, worker_count=2, zero_stage=3)
    assert compute_gradient_error(actual, expected) < 1e-4
    assert compute_weight_difference(actual, expected) < 1e-5


@pytest.mark.parametrize(("family", "layer"), [("wav2vec2", 0), ("gemma", 0), ("pantagruel", 1)])
def test_truncated_encoder_trains_identically_under_zero3(tmp_path, corpus, encoder, family, layer):
    overrides = {"model.encoder": encoder(family), "model.encoder_layer": layer, "train.max_updates": 2}
    settings = STOCHASTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | overrides
    expected = train_job(tmp_path / "single", corpus, settings, zero_stage=1)
    actual = train_job(tmp_path / "sharded", corpus, settings, worker_count=2, zero_stage=3)
    assert compute_gradient_error(actual, expected) < 1e-4


@pytest.mark.parametrize(("precision", "zero_stage"), [("bf16", 0), ("bf16", 1), ("bf16", 2), ("bf16", 3), ("fp16", 1)])
def test_32_micro_batches_in_half_precision_stay_close_to_fp32(
    tmp_path, encoder, precision, zero_stage, record_property
):
    corpus = write_tsv_corpus(tmp_path / "tones", 40, 1, 1, max_word_count=4)
    overrides = {
        "model.encoder": encoder("wav2vec2", 0.0),
        "train.effective_batch": 32,
        "train.freeze_convolutions": True,
        "cluster.micro_batch_seconds": 0.1,
    }
    settings = DETERMINISTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | overrides
    expected = train_job(tmp_path / "fp32", corpus, settings, zero_stage=zero_stage)
    actual = train_job(tmp_path / precision, corpus, settings | {"train.precision": precision}, zero_stage=zero_stage)
    error = compute_gradient_error(actual, expected)
    record_property("error", error)
    assert 1e-5 < error < 1e-2
    assert {tensor.dtype for tensor in actual.load_checkpoint().weights.values()} == {torch.float32}
