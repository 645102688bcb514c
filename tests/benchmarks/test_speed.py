"""The speed benchmark runs, and its two sides compute the same model."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.speed import trainer
from benchmarks.speed.suite import Suite, compute_ratios
from benchmarks.speed.workload import SIZES, write_workload
from panurge_models.encoders.loading import describe_encoder, load_encoder
from panurge_models.masking import Masks
from panurge_models.model import SpeechModel
from panurge_models.ops.packed_batch import pack_waveforms
from panurge_models.settings import GREEDY

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    directory = tmp_path_factory.mktemp("speed")
    write_workload(directory, SIZES["tiny"])
    return directory


@torch.no_grad()
def test_peer_model_has_the_same_loss_and_greedy_tokens(workload):
    peer, items, head = trainer.prepare_training(workload, SIZES["tiny"])
    peer.eval()
    spec = describe_encoder("wav2vec2", workload / "wav2vec2", None, "", "last")
    model = SpeechModel(spec, load_encoder(spec, workload / "wav2vec2"), head).eval()
    items = items[:3]
    waveforms = [item["waveform"] for item in items]
    texts = [SimpleNamespace(translation=head.vocabulary.pieces.decode(item["labels"].tolist())) for item in items]
    loss, token_count = model(pack_waveforms(waveforms), texts, Masks([]), 0.0)
    assert peer(**trainer.collate_batch(items))["loss"].item() == pytest.approx(loss.item() / token_count, rel=1e-5)

    states = head.convert_states(model.encode(pack_waveforms(waveforms)))
    expected_tokens = [hypothesis.tokens for hypothesis in head.search(*states, [8] * 3, GREEDY)]
    assert any(expected_tokens)
    assert peer.generate(waveforms, 1, 7) == expected_tokens


def test_suite_times_panurge_and_the_trainer(workload):
    setup = trainer.prepare_training(workload, SIZES["tiny"])
    results = {"trainer": trainer.time_batches(setup.model, setup.items, (4,))}
    suite = Suite(workload, "tiny")
    suite.run_sequentially(suite.start_measurements(["batch-4"]), results.__setitem__)
    assert results["batch-4"].get("padding") == 0, results["batch-4"]
    assert list(compute_ratios(results)) == ["batch-4 / Trainer"]


def test_baseline_is_timed_by_its_own_script_with_its_own_packages(workload, tmp_path):
    script = tmp_path / "benchmarks/speed/ours.py"
    script.parent.mkdir(parents=True)
    script.write_text("import json, panurge\nprint('ready', flush=True)\ninput()\nprint(json.dumps(panurge.RESULT))")
    (tmp_path / "platform").mkdir()
    (tmp_path / "platform/panurge.py").write_text("RESULT = {'audio_seconds_per_second': 7}")
    suite = Suite(workload, "tiny")
    results = {}
    suite.run_sequentially(suite.start_measurements(["baseline-batch-4"], tmp_path), results.__setitem__)
    assert results["baseline-batch-4"].get("audio_seconds_per_second") == 7, results


def test_gpu_check_rejects_a_machine_without_a_gpu(on_a_cpu, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 2
    assert "no CUDA GPU" in result.stderr
