"""`panurge evaluate`, on Whisper, a pulled model and a cascade."""

import json

import pytest
import torch

import panurge_models
from panurge.evaluation.compare import compare_systems
from panurge.evaluation.evaluate import evaluate_system
from panurge_models.errors import InputError
from tests.support.cli import list_imported_modules, run_cli
from tests.support.steno import pull_model
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

WHISPER = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def model_directory(recogniser, tmp_path_factory):
    return pull_model(recogniser, tmp_path_factory.mktemp("pulled") / "steno")


def test_a_cascade_is_scored_like_a_trial_and_can_be_compared_with_it(tmp_path, corpus, model_directory, text_model):
    job = LocalJob(tmp_path, corpus)
    job.run()
    output_directory = tmp_path / "scored"
    translator = text_model("marian")
    result = run_cli("evaluate", model_directory, corpus, "--then", translator, "--out", output_directory, "--json")
    assert result.exit_code == 0
    evaluation = json.loads(result.stdout)
    assert evaluation["signatures"] == job.read_report().trials[0].sets["test"].signatures

    stores = (job.store, job.store)
    comparison = compare_systems(job.name, str(output_directory), stores, None, "chrf")
    assert comparison.b.name == f"{model_directory}, then {translator}"
    assert comparison.b.mean == pytest.approx(evaluation["scores"]["chrf"])

    evaluate_system(panurge_models.load(model_directory), corpus).write(tmp_path / "transcripts")
    with pytest.raises(InputError, match="not scored on the utterances and references of test"):
        compare_systems(job.name, str(tmp_path / "transcripts"), stores, None, None)


def test_json_is_the_only_standard_output_of_a_process_that_uses_transformers(
    corpus, model_directory, text_model, command
):
    arguments = ["evaluate", model_directory, corpus, "--first", "1", "--then", text_model("marian"), "--json"]
    process = command(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert json.loads(process.stdout)["utterances"] == 1
    # Importing DeepSpeed logs to standard output, but only on some machines.
    assert "deepspeed" not in list_imported_modules(process)


def test_whisper_is_scored_on_the_first_utterances(corpus):
    options = ["--first", "1", "--beam-size", "1", "--task", "translate", "--language", "fr"]
    result = run_cli("evaluate", WHISPER, corpus, *options)
    assert result.exit_code == 0
    assert "test-first-1" in result.stdout
    assert "BLEU" in result.stdout


def test_the_language_option_selects_the_normalization(corpus, model_directory):
    result = run_cli("evaluate", model_directory, corpus, "--language", "wo")
    assert result.exit_code == 0
    assert "normalisation:neutral-1" in result.stdout


@pytest.mark.parametrize(
    ("is_whisper", "options", "translator_family", "message"),
    [
        (True, [], None, "Whisper needs --task"),
        (True, ["--task", "translate", "--language", "xx"], None, "has no language xx"),
        (True, ["--task", "translate"], "marian", "--then follows a recogniser"),
        (False, ["--language", "fr"], "marian", "is not a Whisper"),
        (False, ["--language", "Wolof"], None, "must be an ISO code"),
        (False, ["--target-language", "fr"], None, "there is no --then"),
        (False, [], "llama", "is not a translation model"),
    ],
)
def test_invalid_options_are_rejected(
    corpus, model_directory, text_model, is_whisper, options, translator_family, message
):
    if translator_family:
        options = [*options, "--then", text_model(translator_family)]
    result = run_cli("evaluate", WHISPER if is_whisper else model_directory, corpus, *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_running_out_of_gpu_memory_suggests_the_cpu(corpus, monkeypatch):
    def raise_out_of_memory(*_arguments, **_options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("panurge.evaluation.baselines.generate_with_whisper", raise_out_of_memory)
    result = run_cli("evaluate", WHISPER, corpus, "--first", "1", "--task", "translate")
    assert result.exit_code == 1
    assert "Try --device cpu" in result.stderr
