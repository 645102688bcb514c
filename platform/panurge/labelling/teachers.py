"""Teachers: ASR models that return a transcript and a confidence. Whisper, Qwen3-ASR, CTC or a pulled model."""

import math
import statistics
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import panurge_models
from panurge.data.parsing.text import clean_text
from panurge.evaluation.whisper_generation import generate_with_whisper
from panurge.labelling.model_loading import LabellingModel
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.errors import InputError
from panurge_models.inference.bundle import read_config
from panurge_models.inference.model import PulledModel
from panurge_models.text.languages import FRENCH, parse_language
from panurge_models.text_models.loading import load_processor
from panurge_models.words import join_words

# Twice the token rate of fast speech, so only a teacher that is looping reaches the limit.
_MAX_TOKENS_PER_SECOND = 13
_EXTRA_TOKEN_COUNT = 16
_MIN_WORD_CONFIDENCE = 1e-9
_GENERATION_CONFIG = "generation_config.json"


class TeacherOutput(NamedTuple):
    text: str
    confidence: float
    """The geometric mean of the token probabilities."""


Teacher = Callable[[Sequence[np.ndarray]], list[TeacherOutput]]


class _TeacherKind(Enum):
    PULLED = "pulled"
    CTC = "ctc"
    WHISPER = "whisper"
    QWEN3_ASR = "qwen3_asr"


def _detect_kind(model: LabellingModel) -> _TeacherKind:
    config = model.read_config()
    if "format_version" in config or ("base_model" in config and "model_type" not in config):
        if read_config(model.resolve_directory()).settings.purpose.command != "transcribe":
            raise InputError(f"{model.name} is a translation model, and a teacher must transcribe.")
        return _TeacherKind.PULLED
    if any(name.endswith("ForCTC") for name in config.get("architectures") or ()):
        return _TeacherKind.CTC
    model_type = config.get("model_type")
    if model_type not in (_TeacherKind.WHISPER.value, _TeacherKind.QWEN3_ASR.value):
        raise InputError(
            f"{model.name} is a model of type {model_type}. "
            "A teacher is a Whisper, a Qwen3-ASR in transformers' format, a CTC model or a pulled Sténo."
        )
    return _TeacherKind(model_type)


def has_language_prompt(model: LabellingModel) -> bool:
    """Return whether the teacher's prompt names the language, which then changes its transcripts."""
    return _detect_kind(model) in (_TeacherKind.WHISPER, _TeacherKind.QWEN3_ASR)


def find_teacher_language(model: LabellingModel) -> str | None:
    """Return the only language that the teacher transcribes, if its files declare one."""
    kind = _detect_kind(model)
    if kind is _TeacherKind.PULLED:
        # A model that records no language was trained under French rules.
        return parse_language(read_config(model.resolve_directory()).output_language or FRENCH)
    if kind is _TeacherKind.WHISPER and "lang_to_id" not in model.read_config(_GENERATION_CONFIG):
        return "en"
    return None


def check_teacher_language(model: LabellingModel, language: str | None) -> None:
    """Raise InputError if the teacher's prompt needs a language, and `language` is None or unsupported."""
    if not has_language_prompt(model):
        return
    if language is None:
        raise InputError(
            f"{model.name} needs the language of the speech, which neither a corpus layout nor a teacher declares. "
            "Set label.language to its ISO code, such as fr or en."
        )
    unsupported = InputError(
        f"{model.name} does not support the language {language}. Change label.language or the teacher.",
        key="label.language",
    )
    if _detect_kind(model) is _TeacherKind.WHISPER:
        if f"<|{language}|>" not in model.read_config(_GENERATION_CONFIG).get("lang_to_id", ["<|en|>"]):
            raise unsupported
        return
    processor = load_processor(model.resolve_directory())
    try:
        processor.apply_transcription_request(audio=[np.zeros(SAMPLE_RATE, np.float32)], language=language)
    except ValueError as error:
        raise unsupported from error


def load_teacher(model: LabellingModel, language: str | None, device: torch.device) -> Teacher:
    """Load `model` on `device`, as a function from a batch of waveforms to their transcripts and confidences."""
    kind = _detect_kind(model)
    if kind is _TeacherKind.PULLED:
        return partial(
            _transcribe_with_pulled_model, panurge_models.load(model.resolve_directory(), device=str(device))
        )
    if kind is _TeacherKind.CTC:
        return partial(_transcribe_with_ctc, *model.load_with_processor("AutoModelForCTC", device))
    generate = generate_with_whisper if kind is _TeacherKind.WHISPER else _generate_with_qwen
    seq2seq_model, processor = model.load_with_processor("AutoModelForSpeechSeq2Seq", device)
    return partial(_transcribe_autoregressively, generate, seq2seq_model, processor, language)


class _ConfidenceRecorder:
    """A logits processor that records the log-probability of the token that greedy decoding selects at each step."""

    def __init__(self) -> None:
        self._log_probabilities: list[Tensor] = []
        self._token_ids: list[Tensor] = []

    def __call__(self, _input_ids: Tensor, logits: Tensor) -> Tensor:
        log_probabilities, token_ids = logits.float().log_softmax(-1).max(-1)
        self._log_probabilities.append(log_probabilities)
        self._token_ids.append(token_ids)
        return logits

    def compute_confidences(self, eos_token_ids: list[int], max_token_counts: list[int]) -> list[float]:
        """Return each row's geometric mean probability, up to and including its first end-of-sequence token.

        A row that does not end within its entry of `max_token_counts` gets 0.
        """
        log_probabilities = torch.stack(self._log_probabilities, 1).cpu()
        is_eos = torch.isin(torch.stack(self._token_ids, 1).cpu(), torch.tensor(eos_token_ids))
        token_counts = (is_eos.int().argmax(1) + 1).tolist()
        confidences = []
        for row, (token_count, max_token_count) in enumerate(zip(token_counts, max_token_counts, strict=True)):
            has_ended = is_eos[row].any() and token_count <= max_token_count
            confidences.append(math.exp(log_probabilities[row, :token_count].mean()) if has_ended else 0.0)
        return confidences


def _generate_with_qwen(
    model: Any, processor: Any, waveforms: Sequence[np.ndarray], language: str | None, **generation_options: Any
) -> list[str]:
    inputs = processor.apply_transcription_request(audio=list(waveforms), language=language)
    prompt_length = inputs["input_ids"].shape[1]
    token_ids = model.generate(**inputs.to(model.device, model.dtype), do_sample=False, **generation_options)
    return processor.decode(token_ids[:, prompt_length:], return_format="transcription_only")


@torch.inference_mode()
def _transcribe_autoregressively(
    generate: Callable[..., list[str]],
    model: Any,
    processor: Any,
    language: str | None,
    waveforms: Sequence[np.ndarray],
) -> list[TeacherOutput]:
    recorder = _ConfidenceRecorder()
    max_token_counts = [
        _EXTRA_TOKEN_COUNT + _MAX_TOKENS_PER_SECOND * len(waveform) // SAMPLE_RATE for waveform in waveforms
    ]
    texts = generate(
        model,
        processor,
        waveforms,
        language,
        num_beams=1,
        max_new_tokens=max(max_token_counts),
        logits_processor=[recorder],
    )
    eos_token_ids = model.generation_config.eos_token_id
    if not isinstance(eos_token_ids, list):
        eos_token_ids = [eos_token_ids]
    confidences = recorder.compute_confidences(eos_token_ids, max_token_counts)
    return [TeacherOutput(clean_text(text), confidence) for text, confidence in zip(texts, confidences, strict=True)]


@torch.inference_mode()
def _transcribe_with_ctc(model: Any, processor: Any, waveforms: Sequence[np.ndarray]) -> list[TeacherOutput]:
    outputs = []
    # One waveform at a time, because padding changes the output of some CTC models.
    for waveform in waveforms:
        inputs = processor(audio=waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        logits = model(**inputs.to(model.device, model.dtype)).logits[0]
        log_probabilities, labels = logits.float().log_softmax(-1).max(-1)
        non_blank_log_probabilities = log_probabilities[labels != model.config.pad_token_id]
        confidence = math.exp(non_blank_log_probabilities.mean()) if len(non_blank_log_probabilities) else 0.0
        text = processor.tokenizer.decode(labels.tolist())
        if unknown_token := processor.tokenizer.unk_token:
            text = text.replace(unknown_token, "")
        outputs.append(TeacherOutput(clean_text(text), confidence))
    return outputs


def _transcribe_with_pulled_model(model: PulledModel, waveforms: Sequence[np.ndarray]) -> list[TeacherOutput]:
    sample_counts = [len(waveform) for waveform in waveforms]
    decode_words = partial(model.head.words, settings=model.settings)
    outputs = []
    for words in model.map_states(sample_counts, waveforms.__getitem__, decode_words):
        word_confidences = [max(word["conf"], _MIN_WORD_CONFIDENCE) for word in words]
        outputs.append(TeacherOutput(join_words(words), statistics.geometric_mean(word_confidences) if words else 0.0))
    return outputs
