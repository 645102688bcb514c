"""Whisper and cascades as systems to evaluate."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

from panurge.data.registry import read_corpus
from panurge.evaluation.baselines import Cascade, Whisper, resolve_model_directory
from panurge.planning.data_preparation import prepare_scored_split
from panurge_models.errors import InputError
from panurge_models.settings import GREEDY, TRANSCRIPTION
from tests.support.recipes import ROOT
from tests.support.text_models import LANGUAGE_CODES, get_language_token, make_decoder_keys
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

WHISPER = "openai/whisper-tiny"
T5 = "google-t5/t5-small"


def make_recognizer(*transcripts):
    """Return a system that outputs `transcripts`, so that a test chooses the translation model's input."""
    return SimpleNamespace(
        name="recognizer",
        purpose=TRANSCRIPTION,
        segmentation="utterance",
        lm=None,
        get_decode_settings=lambda _: GREEDY,
        decode_utterances=lambda *_: [[transcript] for transcript in transcripts],
    )


def copy_with_json_fields(model_directory, destination, file_name, **fields):
    copy_directory = shutil.copytree(model_directory, destination / model_directory.name)
    path = copy_directory / file_name
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return copy_directory


def test_t5_translates_between_the_given_languages_and_keeps_an_empty_transcript_empty():
    recognizer = make_recognizer("The house is small.", "", "The cat is black.")
    cascade = Cascade(recognizer, resolve_model_directory(T5), "English", "French", "cpu")
    assert cascade.decode_utterances([1] * 3, None, [GREEDY]) == [
        ["La maison est petite."],
        [""],
        ["Le chat est noir."],
    ]


@pytest.mark.parametrize("family", ["marian", "mbart", "mbart50", "nllb", "m2m"])
def test_a_cascade_matches_the_documented_usage_of_each_family(text_model, family):
    directory = text_model(family)
    source_language, target_language = LANGUAGE_CODES.get(family, (None, None))
    cascade = Cascade(make_recognizer("un deux trois"), directory, source_language, target_language, "cpu")
    encoder_inputs = []
    cascade.model.get_encoder().register_forward_pre_hook(
        lambda _module, _args, kwargs: encoder_inputs.append(kwargs["input_ids"].tolist()), with_kwargs=True
    )
    ((translation,),) = cascade.decode_utterances([1], None, [GREEDY])

    tokenizer_options = {"src_lang": source_language} if source_language else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, **tokenizer_options)
    options = {}
    if target_language:
        language_id = tokenizer.convert_tokens_to_ids(get_language_token(family))
        if family == "mbart":
            options = {"decoder_start_token_id": language_id}
        else:
            options = {"decoder_start_token_id": 2, "forced_bos_token_id": language_id}
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    inputs = tokenizer("un deux trois", return_tensors="pt")
    token_ids = model.generate(**inputs, **options, max_new_tokens=28)[0, :-1]
    expected = " ".join(tokenizer.decode(token_ids, skip_special_tokens=True).split())
    assert expected
    assert translation.startswith(expected)
    # A random model's output barely depends on the source language's token, so the input is compared too.
    assert encoder_inputs == [inputs["input_ids"].tolist()]

    with pytest.raises(InputError, match="needs --source-language" if source_language else "no --target-language"):
        Cascade(make_recognizer(), directory, None, "en_XX", "cpu")


def test_a_tokenizer_that_would_drop_the_language_is_rejected(text_model, corpus, tmp_path):
    directory = copy_with_json_fields(text_model("nllb"), tmp_path, "tokenizer_config.json", legacy_behaviour=True)
    with pytest.raises(InputError, match="legacy_behaviour"):
        Cascade(make_recognizer(), directory, *LANGUAGE_CODES["nllb"], "cpu")
    with pytest.raises(InputError, match="legacy_behaviour"):
        LocalJob(tmp_path, corpus, make_decoder_keys(directory)).make_plan()


def test_a_cascade_ignores_the_length_penalty_of_the_models_generation_config(tmp_path):
    def translate_with(directory):
        recognizer = make_recognizer("The house is small, is it not? Yes.")
        cascade = Cascade(recognizer, directory, "English", "French", "cpu")
        return cascade.decode_utterances([1], None, [cascade.get_decode_settings(3)])

    original = resolve_model_directory(T5)
    edited = copy_with_json_fields(original, tmp_path, "generation_config.json", length_penalty=-9.0)
    assert translate_with(edited) == translate_with(original)


def test_whisper_performs_its_task_and_decodes_past_30_seconds():
    def decode_with(task, waveforms):
        whisper = Whisper(resolve_model_directory(WHISPER), task, "fr", "cpu")
        sample_counts = [len(waveform) for waveform in waveforms]
        return [text for (text,) in whisper.decode_utterances(sample_counts, waveforms.__getitem__, [GREEDY])]

    split = prepare_scored_split(
        read_corpus(ROOT / "platform/panurge/runner/demo_files/corpus"), "test", 2, "transcript"
    )
    short_waveform = split.read_waveform(0)
    long_waveform = np.concatenate([short_waveform, np.zeros(29 * 16_000, np.float32), split.read_waveform(1)])
    short_text, long_text = decode_with("transcribe", [short_waveform, long_waveform])
    assert "docteur" in short_text
    assert len(long_text) > 1.5 * len(short_text)
    assert "doctor" in decode_with("translate", [short_waveform])[0]


def test_a_whisper_without_a_tokenizer_is_rejected(tmp_path):
    for name in ("config.json", "generation_config.json", "preprocessor_config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(resolve_model_directory(WHISPER) / name)
    with pytest.raises(InputError, match="has no tokenizer"):
        Whisper(tmp_path, "transcribe", "fr", "cpu")
