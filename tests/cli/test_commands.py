"""The commands, each in its own process, on a translator that has learned the synthetic tone language."""

import json
import os
import subprocess
import sys

import pytest

from infra.seaweed import find_free_ports
from tests.support.cli import list_imported_modules, run_cli
from tests.support.corpora import write_tsv_corpus
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

HEAVY_MODULES = {"torch", "ray", "deepspeed", "transformers"}


@pytest.fixture(scope="module")
def large_corpus(tmp_path_factory):
    return write_tsv_corpus(tmp_path_factory.mktemp("trained") / "tones", 1200, 12, 20, max_word_count=4)


@pytest.fixture(scope="module")
def trained_job(large_corpus):
    keys = {
        "model.decoder.width": 48,
        "model.adapter": {"layers": 1, "stack_frames": 4},
        "model.ctc_weight": 0.3,
        "model.dropout": 0.0,
        "train.max_updates": 300,
        "train.effective_batch": 16,
        "train.learning_rate": 4e-3,
        "train.augment.time_mask": 0.0,
        "cluster.micro_batch_seconds": 20,
    }
    job = LocalJob(large_corpus.parent, large_corpus, keys)
    job.run()
    return job


@pytest.fixture(scope="module")
def model_directory(trained_job, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pulled") / "model"
    assert "mean dev BLEU" in run_cli("pull", "tones", directory, "--storage", trained_job.storage).stdout
    return directory


@pytest.fixture
def hypotheses_path(trained_job):
    return next(trained_job.store.root.glob("trials/*/scores/*/test.hyp"))


def test_evaluate_reproduces_the_stored_scores(trained_job, model_directory, large_corpus, command):
    evaluation = json.loads(command("evaluate", model_directory, large_corpus, "--json").stdout)
    assert evaluation["scores"] == trained_job.read_report().trials[0].scores["test"]


def test_sacrebleu_reproduces_the_stored_scores(trained_job, hypotheses_path):
    trial = trained_job.read_report().trials[0]
    arguments = [hypotheses_path.with_suffix(".ref"), "-i", hypotheses_path, "-m", "bleu", "chrf", "-w", "8"]
    metrics = json.loads(subprocess.check_output([sys.executable, "-m", "sacrebleu", *arguments]))
    assert [metric["score"] for metric in metrics] == pytest.approx(list(trial.scores["test"].values()))
    assert [metric["signature"] for metric in metrics] == list(trial.signatures.values())


def test_shuffling_the_audio_lowers_the_score(trained_job, model_directory, large_corpus):
    shuffled = json.loads(run_cli("evaluate", model_directory, large_corpus, "--json", "--shuffle-audio").stdout)
    assert trained_job.read_report().trials[0].scores["test"]["chrf"] > 70
    assert shuffled["scores"]["chrf"] < 45


def test_translate_prints_one_line_per_file_and_imports_only_torch(
    model_directory, large_corpus, hypotheses_path, command
):
    paths = [large_corpus / name for name in ("audio/test0.wav", "test.tsv", "audio/test1.wav")]
    process = command("translate", model_directory, *paths, status=2, PYTHONPROFILEIMPORTTIME="1")
    first, second = hypotheses_path.read_text().splitlines()[:2]
    assert process.stdout.splitlines() == [first, "", second]
    assert "test.tsv cannot be read as audio" in process.stderr
    assert list_imported_modules(process) & HEAVY_MODULES == {"torch"}


def test_ls_reads_only_the_store(trained_job, command):
    process = command("ls", PANURGE_STORAGE=trained_job.storage, PYTHONPROFILEIMPORTTIME="1")
    assert "1 finished" in process.stdout
    assert not list_imported_modules(process) & HEAVY_MODULES
    assert trained_job.trial_id in run_cli("ls", "tones", "--storage", trained_job.storage).stdout


def test_report_reads_only_the_store(trained_job, command):
    process = command("report", "tones", "--json", PANURGE_STORAGE=trained_job.storage, PYTHONPROFILEIMPORTTIME="1")
    assert not list_imported_modules(process) & HEAVY_MODULES
    report = json.loads(process.stdout)
    assert report["metric"] == "bleu"
    assert report["best_trial"] == trained_job.trial_id
    configuration = report["configurations"][0]
    assert configuration.keys() >= {"settings", "dev", "test", "trials"}
    assert configuration["trials"][0].keys() >= {"id", "seed", "status", "updates", "dev", "test"}


def test_output_is_utf8_in_any_locale(trained_job, command):
    assert "±" in command("report", "tones", PANURGE_STORAGE=trained_job.storage, PYTHONIOENCODING="ascii").stdout


def test_an_unknown_job_name_lists_the_stored_jobs(trained_job):
    result = run_cli("report", "tone", "--storage", trained_job.storage)
    assert result.exit_code == 2
    assert "tones" in result.stderr.replace(trained_job.storage, "")


def test_check_lists_the_trials_with_their_state_and_epochs(trained_job, command):
    output = json.loads(command("check", trained_job.path, "sweep.seeds=[1, 2]", "--json").stdout)
    assert output["trials"] == 2
    assert output["job"]["train"]["effective_batch"] == 16
    assert [(trial["state"], round(trial["epochs"])) for trial in output["plan"]] == [("reused", 4), ("new", 4)]


@pytest.mark.parametrize("command_name", ["check", "run"])
def test_an_unknown_key_is_reported_before_heavy_imports(tmp_path, corpus, command, command_name):
    job = LocalJob(tmp_path, corpus, {"train.batch_size": 8})
    start_cpu_seconds = os.times().children_user
    process = command(command_name, job.path, status=2, PYTHONPROFILEIMPORTTIME="1")
    assert os.times().children_user - start_cpu_seconds < 2
    assert "train.effective_batch" in process.stderr
    assert not list_imported_modules(process) & HEAVY_MODULES


def test_an_unreachable_cluster_is_named(trained_job, command):
    address = f"127.0.0.1:{find_free_ports(1)[0]}"
    assert f"RAY_ADDRESS={address}" in command("run", trained_job.path, status=2, RAY_ADDRESS=address).stderr


def test_corpus_prints_sizes_rows_and_problems(tmp_path, command):
    directory = write_tsv_corpus(tmp_path / "tones", 3, 2, 1)
    output = json.loads(command("corpus", directory, "--json", "--list").stdout)
    assert output["layout"] == "tsv"
    assert output["problems"] == []
    assert output["splits"]["train"]["utterances"] == 3
    assert output["rows"][0].keys() == {"split", "id", "duration", "transcript", "translation"}
    (directory / "audio/dev1.wav").unlink()
    assert "dev.tsv:3: " in command("corpus", directory, status=2).stdout
