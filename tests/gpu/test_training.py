"""The real loop on a GPU. Several workers share it, over Gloo."""

import pytest

from tests.support import faults
from tests.support.comparison import compute_max_difference, compute_relative_error
from tests.support.steno import make_steno_job
from tests.support.text_models import make_llm_keys
from tests.support.training import DETERMINISTIC_SETTINGS, SINGLE_UPDATE_SETTINGS, STOCHASTIC_SETTINGS, load_gradients
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

REFERENCE_KERNELS = "cluster.kernels=reference"
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 1e-1}
FROZEN_SETTINGS = {
    "model.decoder": {"layers": 1, "heads": 2, "width": 32},
    "model.adapter": {"layers": 1, "stack_frames": 2},
    "model.dropout": 0.0,
    "train.augment": {"time_mask": 0.2, "time_mask_seconds": 0.06, "frequency_mask": 0.1},
    "train.max_updates": 24,
    "train.adam_eps": 1e-3,
    "cluster.micro_batch_seconds": None,
}


def run_job(job, *overrides, **options):
    job.run(*overrides, **options)
    assert job.read_record().status == "finished"
    return job


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((family, "bf16") for family in ("wav2vec2", "whisper", "gemma", "pantagruel")),
        ("pantagruel", "fp16"),
        ("xls-r", "fp32"),
    ],
)
def test_gradient_matches_the_fp32_reference(tmp_path, corpus, encoder, family, precision):
    overrides = {"model.encoder": encoder(family, 0.0), "cluster.micro_batch_seconds": None}
    settings = DETERMINISTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | overrides
    expected = run_job(LocalJob(tmp_path / "reference", corpus, settings), REFERENCE_KERNELS)
    actual = run_job(LocalJob(tmp_path / "fast", corpus, settings | {"train.precision": precision}))
    assert compute_relative_error(load_gradients(actual), load_gradients(expected)) < TOLERANCES[precision]


def test_steno_gradient_in_fp16_matches_the_fp32_reference(tmp_path, corpus, encoder):
    overrides = {"model.encoder": encoder("gemma"), "model.dropout": 0.0, "train.tune_encoder_layers": 1}
    settings = SINGLE_UPDATE_SETTINGS | overrides
    expected = run_job(make_steno_job(tmp_path / "reference", corpus, settings), REFERENCE_KERNELS)
    actual = run_job(make_steno_job(tmp_path / "fast", corpus, settings | {"train.precision": "fp16"}))
    assert compute_relative_error(load_gradients(actual), load_gradients(expected)) < TOLERANCES["fp16"]


@pytest.mark.parametrize("zero_stage", [1, 2, 3])
def test_two_workers_match_single_worker_weights(tmp_path, corpus, encoder, zero_stage):
    overrides = {"model.encoder": encoder("pantagruel"), "train.max_updates": 3}
    settings = STOCHASTIC_SETTINGS | SINGLE_UPDATE_SETTINGS | overrides
    expected = run_job(LocalJob(tmp_path / "single", corpus, settings), zero_stage=0)
    actual = run_job(LocalJob(tmp_path / "sharded", corpus, settings), worker_count=2, zero_stage=zero_stage)
    assert compute_max_difference(actual.load_checkpoint().weights, expected.load_checkpoint().weights) < 1e-5


@pytest.mark.parametrize(("worker_count", "precision"), [(1, "fp32"), (2, "fp32"), (1, "fp16")])
def test_cuda_graphs_give_the_losses_of_eager_passes(tmp_path, corpus, worker_count, precision):
    expected = run_job(LocalJob(tmp_path / "eager", corpus, FROZEN_SETTINGS), REFERENCE_KERNELS)
    job = LocalJob(tmp_path / "graphs", corpus, FROZEN_SETTINGS | {"train.precision": precision})
    log_path = tmp_path / "replays"
    worker_setup = faults.combine_faults(faults.compile_short_phases(), faults.log_graph_replays(log_path))
    actual = run_job(job, worker_count=worker_count, worker_setup=worker_setup)
    assert actual.read_history().losses == pytest.approx(expected.read_history().losses, rel=TOLERANCES[precision])
    assert len(log_path.read_text()) > 10


def test_compiled_blocks_train_identically_under_zero3(tmp_path, corpus, encoder):
    overrides = {"model.encoder": encoder("pantagruel"), "train.precision": "fp16", "train.max_updates": 2}
    settings = SINGLE_UPDATE_SETTINGS | overrides
    options = {"worker_setup": faults.compile_short_phases()}
    expected = run_job(LocalJob(tmp_path / "single", corpus, settings), zero_stage=0, **options)
    actual = run_job(LocalJob(tmp_path / "sharded", corpus, settings), worker_count=2, zero_stage=3, **options)
    assert compute_relative_error(load_gradients(actual), load_gradients(expected)) < TOLERANCES["fp16"]


def test_update_synchronizes_once(tmp_path, corpus, encoder):
    settings = {
        "model.encoder": encoder("pantagruel"),
        "train.precision": "fp16",
        "train.max_updates": 8,
        "train.freeze_encoder_updates": 4,
    }
    log_path = tmp_path / "synchronizations"
    run_job(LocalJob(tmp_path, corpus, settings), worker_setup=faults.log_synchronizations(log_path))
    counts = log_path.read_text().split()
    # The first update of each phase is excluded, because it creates Adam's state.
    assert counts[1:4] + counts[5:] == ["1"] * 6


@pytest.mark.parametrize("tuning", ["frozen", "lora"])
def test_speech_llm_trains_in_bf16(tmp_path, corpus, text_model, tuning):
    settings = make_llm_keys(text_model(), tuning=tuning) | {"train.max_updates": 12, "train.precision": "bf16"}
    losses = run_job(LocalJob(tmp_path, corpus, settings)).read_history().losses
    assert None not in losses
    assert losses[-1] < losses[0]


def test_wrong_kernel_fails_the_trial_and_names_the_setting(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("PANURGE_CACHE", str(tmp_path / "cache"))
    job = LocalJob(tmp_path, corpus)
    job.run(retry_failures=True, worker_setup=faults.corrupt_fused_attention())
    record = job.read_record()
    assert record.status == "failed"
    assert "cluster.kernels: reference" in record.error
    run_job(job, REFERENCE_KERNELS, worker_setup=faults.corrupt_fused_attention())
