"""Baselines for `evaluate`: Whisper, and a cascade of an ASR system and a text translation model."""

import json
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from panurge.config.schema.data import Segmentation
from panurge.data.parsing.text import clean_text
from panurge.evaluation.whisper_generation import generate_with_whisper
from panurge_models.errors import InputError
from panurge_models.ops.device import resolve_device
from panurge_models.pretrained.hub import is_hub_id
from panurge_models.pretrained.model_files import CONFIG_FILE
from panurge_models.settings import PURPOSES, TRANSCRIPTION, TRANSLATION, DecodeSettings, Purpose
from panurge_models.text_models.files import download_text_model, list_text_model_files
from panurge_models.text_models.loading import (
    SEQ2SEQ_LM,
    get_context_length,
    get_model_name,
    load_model,
    load_processor,
)
from panurge_models.text_models.tokenizer import TextTokenizer

logger = logging.getLogger(__name__)

WaveformReader = Callable[[int], np.ndarray]
_BATCH_SIZE = 8
# Only a translation that is looping reaches this length.
_MAX_OUTPUT_TOKENS_PER_INPUT_TOKEN = 3
_EXTRA_TOKEN_COUNT = 16
_WHISPER_PROMPT_LENGTH = 4
_MAX_LISTED_LANGUAGES = 20


class System(Protocol):
    """Anything that `evaluate_system` can score, such as a pulled model."""

    name: str
    purpose: Purpose
    segmentation: Segmentation
    lm: str | None
    """The directory of the n-gram model that it decodes with, if any."""

    def get_decode_settings(self, beam_size: int | None) -> DecodeSettings: ...

    def decode_utterances(
        self, sample_counts: Sequence[int], read_waveform: WaveformReader, passes: Sequence[DecodeSettings]
    ) -> list[list[str]]:
        """Return each utterance's hypothesis under each of `passes`. `read_waveform` takes an utterance's index."""


def resolve_model_directory(name: str) -> Path:
    """Return the directory of `name`, which is a path or a Hub id to download."""
    return download_text_model(name, None) if is_hub_id(name) else Path(name).expanduser()


def is_whisper(directory: Path) -> bool:
    try:
        return json.loads((directory / CONFIG_FILE).read_bytes()).get("model_type") == "whisper"
    except OSError, ValueError, AttributeError:
        logger.debug("%s has no valid %s, so it is not a Whisper model.", directory, CONFIG_FILE, exc_info=True)
        return False


def _format_model_name(directory: Path) -> str:
    """Return the path of a local model, or HUB_ID@COMMIT for a download."""
    name = get_model_name(directory)
    return name if name == str(directory) else f"{name}@{directory.name[:8]}"


def _generate_in_batches(lengths: Sequence[int], generate: Callable[[list[int]], list[str]]) -> list[str]:
    """Call `generate` on batches of indices with similar `lengths`, and return the texts in index order."""
    sorted_indices = np.argsort(lengths, kind="stable").tolist()
    texts = [""] * len(lengths)
    for start in range(0, len(sorted_indices), _BATCH_SIZE):
        indices = sorted_indices[start : start + _BATCH_SIZE]
        for index, text in zip(indices, generate(indices), strict=True):
            texts[index] = clean_text(text)
    return texts


class Whisper:
    """A pretrained Whisper that performs `task` on speech in `language`, which it detects if that is None."""

    segmentation: Segmentation = "utterance"
    lm: str | None = None

    def __init__(self, directory: Path, task: str, language: str | None, device: str | None) -> None:
        self.model = load_model(directory, "AutoModelForSpeechSeq2Seq").to(resolve_device(device))
        self.processor = load_processor(directory)
        self.purpose = PURPOSES[task]
        self.name = f"{_format_model_name(directory)}, to {task} {language or 'the language that it detects'}"
        language_tokens = getattr(self.model.generation_config, "lang_to_id", None)
        if language_tokens and language and f"<|{language}|>" not in language_tokens:
            raise InputError(
                f"{get_model_name(directory)} has no language {language}. Set --language to a code such as fr."
            )
        if not language_tokens and (task != "transcribe" or language not in (None, "en")):
            raise InputError(f"{get_model_name(directory)} only transcribes English. Use a multilingual Whisper.")
        self._generate = partial(generate_with_whisper, self.model, self.processor, language=language, task=task)

    def get_decode_settings(self, beam_size: int | None) -> DecodeSettings:
        return DecodeSettings().with_beam_size(beam_size)

    def decode_utterances(
        self, sample_counts: Sequence[int], read_waveform: WaveformReader, passes: Sequence[DecodeSettings]
    ) -> list[list[str]]:
        (settings,) = passes
        generate = partial(self._generate, num_beams=settings.beam_size)
        window_sample_count = self.processor.feature_extractor.n_samples
        max_new_tokens = self.model.config.max_target_positions - _WHISPER_PROMPT_LENGTH

        def decode_batch(indices: list[int]) -> list[str]:
            texts: dict[int, str] = {}
            if short_indices := [index for index in indices if sample_counts[index] <= window_sample_count]:
                waveforms = [read_waveform(index) for index in short_indices]
                texts.update(zip(short_indices, generate(waveforms, max_new_tokens=max_new_tokens), strict=True))
            for index in indices:
                if index not in texts:
                    (texts[index],) = generate([read_waveform(index)], long_form=True)
            return [texts[index] for index in indices]

        return [[text] for text in _generate_in_batches(sample_counts, decode_batch)]


class Cascade:
    """Translates the transcripts of `recognizer`, which keeps its own settings. The beam size is the translator's."""

    purpose = TRANSLATION

    def __init__(
        self,
        recognizer: System,
        directory: Path,
        source_language: str | None,
        target_language: str | None,
        device: str | None,
    ) -> None:
        if recognizer.purpose != TRANSCRIPTION:
            raise InputError(f"--then follows a recogniser, and {recognizer.name} translates.")
        list_text_model_files(directory)  # rejects an incomplete model
        self.recognizer = recognizer
        self.segmentation = recognizer.segmentation
        self.lm = recognizer.lm
        self.name = f"{recognizer.name}, then {_format_model_name(directory)}"
        self.tokens = TextTokenizer(directory)
        if not self.tokens.config.is_encoder_decoder:
            raise InputError(f"{self.tokens.name} is not a translation model, such as Marian, mBART, NLLB or T5.")
        self._input_prefix = self._configure_languages(source_language, target_language)
        self.model = load_model(directory, SEQ2SEQ_LM).to(resolve_device(device))

    def get_decode_settings(self, beam_size: int | None) -> DecodeSettings:
        return DecodeSettings().with_beam_size(beam_size)

    def decode_utterances(
        self, sample_counts: Sequence[int], read_waveform: WaveformReader, passes: Sequence[DecodeSettings]
    ) -> list[list[str]]:
        (settings,) = passes
        recognizer_passes = [self.recognizer.get_decode_settings(None)]
        transcripts = [
            text for (text,) in self.recognizer.decode_utterances(sample_counts, read_waveform, recognizer_passes)
        ]
        translations = _generate_in_batches(
            [len(transcript) for transcript in transcripts],
            lambda indices: self._translate([transcripts[index] for index in indices], settings),
        )
        # A translation model hallucinates on empty input.
        return [
            [translation if transcript else ""]
            for transcript, translation in zip(transcripts, translations, strict=True)
        ]

    def _configure_languages(self, source_language: str | None, target_language: str | None) -> str:
        """Select the languages as the model's family requires, and return the prefix of every input text."""
        tokens = self.tokens
        # A Marian model with several target languages lists them as tags such as >>fra<<.
        target_tags = getattr(tokens.tokenizer, "supported_language_codes", [])
        needs_both = tokens.is_multilingual or "t5" in tokens.config.model_type
        self._check_language_option("--source-language", source_language, is_required=needs_both)
        self._check_language_option("--target-language", target_language, is_required=needs_both or bool(target_tags))

        if tokens.is_multilingual:
            tokens.check_language_prefix()
            tokens.set_language("src_lang", str(source_language))
            tokens.set_language("tgt_lang", str(target_language))
            return ""
        if target_tags:
            if f">>{target_language}<<" not in target_tags:
                supported = ", ".join(tag.strip("<>") for tag in target_tags[:_MAX_LISTED_LANGUAGES])
                raise InputError(f"{tokens.name} has no language {target_language}. It has {supported}.")
            return f">>{target_language}<< "
        return f"translate {source_language} to {target_language}: " if source_language else ""

    def _check_language_option(self, option: str, value: str | None, is_required: bool) -> None:
        if is_required and not value:
            raise InputError(f"{self.tokens.name} needs {option}.")
        if value and not is_required:
            raise InputError(f"{self.tokens.name} takes no {option}. Remove it.")

    @torch.inference_mode()
    def _translate(self, texts: list[str], settings: DecodeSettings) -> list[str]:
        tokenizer = self.tokens.tokenizer
        context_length = get_context_length(self.tokens.config)
        prefixed_texts = [self._input_prefix + text for text in self.tokens.normalize_source_texts(texts)]
        inputs = tokenizer(prefixed_texts, padding=True, return_tensors="pt", split_special_tokens=True)
        input_length = inputs["input_ids"].shape[1]
        if input_length > context_length:
            raise InputError(
                f"A transcript has {input_length} tokens, and {self.tokens.name} accepts at most {context_length}. "
                "Use shorter utterances."
            )
        start_token_ids, _ = self.tokens.get_target_delimiters()
        max_output_length = _MAX_OUTPUT_TOKENS_PER_INPUT_TOKEN * input_length + _EXTRA_TOKEN_COUNT
        token_ids = self.model.generate(
            **inputs.to(self.model.device),
            decoder_input_ids=torch.tensor([start_token_ids] * len(texts), device=self.model.device),
            decoder_start_token_id=start_token_ids[0],
            forced_bos_token_id=None,
            do_sample=False,
            num_beams=settings.beam_size,
            length_penalty=settings.length_penalty,
            max_new_tokens=min(context_length - len(start_token_ids), max_output_length),
        )
        return tokenizer.batch_decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
