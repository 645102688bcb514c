"""Transcription, scoring and the language model, on a Sténo that has learned the corpus of tones."""

import json
import shutil

import jiwer
import numpy as np
import pysubs2
import pytest
import soundfile
import torch
from typer.testing import CliRunner

import panurge_models
from panurge.cli.main import app
from panurge.evaluation.evaluate import evaluate_system
from panurge.lm.build_inputs import build_lm
from panurge.reports.terminal import render_text
from panurge.results.metrics import compute_scores
from panurge_models.errors import InputError
from tests.support.corpora import SAMPLE_RATE, generate_utterances
from tests.support.steno import align_words_to_clips, copy_trained_job, make_steno_job, pull_model
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model_directory(recogniser, tmp_path_factory):
    return pull_model(recogniser, tmp_path_factory.mktemp("pulled") / "model")


@pytest.fixture(scope="module")
def lm_directory(recogniser, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lm")
    build_lm(directory, [], job=recogniser.path, memory_gibibytes=0.25)
    return directory


@pytest.fixture
def linear_output_dtypes():
    """The output dtypes of the `nn.Linear` modules that run during the test."""
    dtypes = set()

    def record_dtype(module, _, output):
        if type(module) is torch.nn.Linear:
            dtypes.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record_dtype):
        yield dtypes


def write_joined_clips(path, clip_count):
    """Write clips with short pauses between them, and return the start, end and transcript of each."""
    rng = np.random.default_rng(7)
    parts = []
    clips = []
    for waveform, transcript, _ in generate_utterances(clip_count, rng, 4):
        start = sum(map(len, parts)) / SAMPLE_RATE
        parts += [waveform, rng.normal(0, 0.01, SAMPLE_RATE // 4)]
        clips.append((start, start + len(waveform) / SAMPLE_RATE, transcript))
    soundfile.write(path, np.concatenate(parts), SAMPLE_RATE)
    return clips


def test_error_rates_count_edits_over_the_whole_set_with_and_without_case():
    references = ["L\u2019été a 21 jours.", "Peut-être !"]
    hypotheses = ["l'été a vingt et un jour.", "Peut être"]
    scores = compute_scores(hypotheses, references, ["wer", "cer", "cased_wer"], "", "fr").scores
    assert scores == pytest.approx({"wer": 100 / 8, "cer": 100 / 34, "cased_wer": 300 / 10})


def test_pulled_model_has_learned_and_reproduces_the_reported_scores(recogniser, model_directory, tones):
    trial = recogniser.read_report().trials[0]
    model = panurge_models.load(model_directory)
    evaluation = evaluate_system(model, tones)
    references = [row.reference for row in evaluation.hypotheses]
    hypotheses = [row.hypothesis for row in evaluation.hypotheses]
    assert evaluation.scores == trial.scores["test"]
    assert trial.test == pytest.approx(100 * jiwer.wer(references, hypotheses))
    assert trial.test < 20
    assert evaluate_system(model, tones, shuffle_audio=True).scores["wer"] > 70
    assert model.transcribe([tones / f"audio/test{index}.wav" for index in range(20)]) == hypotheses


def test_report_ranks_the_lowest_error_rate_first(recogniser, tmp_path, tones):
    job = copy_trained_job(recogniser, tmp_path, tones)
    job.run("sweep.space.train.max_updates=[2, 300]")
    report = job.read_report()
    assert report.best_trial == recogniser.trial_id
    assert "cased CER" in render_text(report)


def test_transcribe_command_times_words_and_writes_subtitles_despite_a_missing_file(model_directory, tmp_path, command):
    clips = write_joined_clips(tmp_path / "long talk.flac", 150)
    soundfile.write(tmp_path / "quiet.wav", np.zeros(40 * SAMPLE_RATE), SAMPLE_RATE)
    arguments = ["transcribe", model_directory, "long talk.flac", "missing.mp3", "quiet.wav"]
    arguments += ["--srt", "subs", "--vtt", "subs"]
    result = command(*arguments, "--json", status=2)
    talk, missing, quiet = json.loads(result.stdout)
    assert "missing.mp3" in result.stderr
    assert "missing.mp3" in missing["error"]
    assert quiet["text"] == ""

    assert sorted(path.name for path in (tmp_path / "subs").glob("*.srt")) == ["long talk.srt", "quiet.srt"]
    for name in ("long talk.srt", "long talk.vtt"):
        cues = pysubs2.load(str(tmp_path / "subs" / name))
        assert [word for cue in cues for word in cue.plaintext.split()] == talk["text"].split()

    tolerance_seconds = 0.02
    is_inside_clip = [
        word.clip_start - tolerance_seconds <= word.start < word.end <= word.clip_end + tolerance_seconds
        for word in align_words_to_clips(talk["words"], clips)
    ]
    assert len(is_inside_clip) > 300
    assert np.mean(is_inside_clip) > 0.95
    assert all(0 < word["conf"] <= 1 for word in talk["words"])
    assert "--overwrite" in command(*arguments, status=2).stderr


def test_inputs_with_the_same_subtitle_path_are_rejected(model_directory, command):
    result = command("transcribe", model_directory, "a/x.wav", "b/x.mp3", "--srt", "s", status=2)
    assert "would both be subtitled" in result.stderr


def test_unsupported_requests_are_rejected(model_directory, tones):
    model = panurge_models.load(model_directory)
    clip = tones / "audio/test0.wav"
    with pytest.raises(InputError, match="Use `transcribe`"):
        model.translate(clip)
    with pytest.raises(InputError, match="needs a language model"):
        model.transcribe(clip, beam_size=8)
    with pytest.raises(InputError, match="from 1 to 30 s"):
        model.transcribe(clip, block_seconds=31)
    with pytest.raises(InputError, match=r"one \.bin file"):
        panurge_models.load(model_directory, lm=True)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [(None, torch.float32), ("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
def test_precision_sets_the_dtype_in_python_and_on_the_command_line(
    model_directory, tones, linear_output_dtypes, precision, dtype
):
    model = panurge_models.load(model_directory, device="cpu")
    clip = tones / "audio/test0.wav"
    text = model.transcribe(clip, precision=precision)
    assert linear_output_dtypes == {dtype}
    assert text
    assert text == model.transcribe(clip)

    linear_output_dtypes.clear()
    options = ["--device", "cpu", "--trust-remote-code", *(["--precision", precision] if precision else [])]
    result = CliRunner().invoke(app, ["transcribe", str(model_directory), str(clip), *options])
    assert result.exit_code == 0
    assert result.stdout == f"{text}\n"
    assert linear_output_dtypes == {dtype}


def test_translate_takes_a_precision(tmp_path, corpus, linear_output_dtypes):
    job = LocalJob(tmp_path, corpus, {"train.max_updates": 1})
    job.run()
    directory = pull_model(job, tmp_path / "model")
    clip = corpus / "audio/test0.wav"
    text = panurge_models.load(directory, device="cpu").translate(clip, precision="bf16")
    result = CliRunner().invoke(app, ["translate", str(directory), str(clip), "--device", "cpu", "--precision", "bf16"])
    assert result.exit_code == 0
    assert result.stdout == f"{text}\n"
    assert linear_output_dtypes == {torch.bfloat16}


def test_unknown_precision_is_rejected(model_directory, tones, command):
    clip = tones / "audio/test0.wav"
    with pytest.raises(InputError, match="precision is 'int8', but must be one of fp32, bf16, fp16"):
        panurge_models.load(model_directory).transcribe(clip, precision="int8")
    error = command("transcribe", model_directory, clip, "--precision", "int8", status=2).stderr
    assert "int8" in error
    assert "bf16" in error


def test_language_model_only_rescores_the_trial_and_is_pulled_with_it(recogniser, lm_directory, tmp_path, tones):
    job = copy_trained_job(recogniser, tmp_path, tones)
    lm_copy = shutil.copytree(lm_directory, tmp_path / "lm")
    # This word bonus deletes words, so the scores show whether the language model was used.
    overrides = [f"decode.lm={lm_copy}", "decode.beta=-20", "decode.beam_size=8"]
    assert [trial.state for trial in job.make_plan(*overrides).trials.values()] == ["rescored"]
    job.run(*overrides, worker_count=2)
    shutil.rmtree(lm_copy)
    report = job.read_report()
    scores = report.trials[0].scores["test"]
    assert scores["wer"] > scores["greedy_wer"]
    assert scores["greedy_wer"] == recogniser.read_report().trials[0].test
    assert "greedy WER" in render_text(report)

    directory = pull_model(job, tmp_path / "model")
    lm_config = json.loads((directory / "lm/lm_config.json").read_text())
    assert lm_config.items() > {"alpha": 0.4, "beta": -20, "beam": 8}.items()
    evaluation = evaluate_system(panurge_models.load(directory), tones)
    assert evaluation.scores == scores
    assert evaluation.lm_excludes_split
    assert evaluate_system(panurge_models.load(directory, lm=False), tones).scores["wer"] == scores["greedy_wer"]


def test_language_model_that_may_contain_scored_text_is_rejected(tmp_path, corpus, lm_directory):
    with pytest.raises(InputError, match=r"tones.yaml:\d+: decode.lm was not cleaned of dev"):
        make_steno_job(tmp_path, corpus, {"decode.lm": lm_directory}).make_plan()


def test_truncated_language_model_is_rejected(model_directory, lm_directory, tmp_path):
    binary_path = shutil.copytree(lm_directory, tmp_path / "lm") / "fr_4gram.bin"
    binary_path.write_bytes(binary_path.read_bytes()[:300])
    with pytest.raises(InputError, match="damaged"):
        panurge_models.load(model_directory, lm=binary_path.parent)
