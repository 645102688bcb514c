"""Small heads on log-mel features around the tiny text models. A model's directory is named by its family."""

from pathlib import Path
from types import SimpleNamespace

import torch

from panurge_models.encoders.loading import describe_encoder
from panurge_models.kinds import parse_model_settings
from panurge_models.model import build_head
from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.speech_llm.prompt import Prompt
from panurge_models.translator.vocabulary import TranslatorVocabulary
from tests.support.text_models import DECODER_FAMILIES, get_target_language

LOG_MEL_SPEC = describe_encoder("log-mel", Path(), None, "log-mel", "last")
FRAME_COUNTS = torch.tensor([31, 70, 8, 52])
TRANSLATIONS = ["one two", "three", "four five six one", "two two"]


def make_texts(translations):
    return [SimpleNamespace(transcript="un", translation=translation) for translation in translations]


def build_vocabulary(directory, **model_keys):
    """Return the vocabulary of a translator or a speech LLM, whichever the text model in `directory` suits."""
    settings, files = _learn_vocabulary_files(directory, model_keys)
    return _get_vocabulary_class(settings)(settings, files)


def build_head_and_states(directory, **model_keys):
    """Return a head in eval mode, and padded states of FRAME_COUNTS, with random values in their padding."""
    torch.manual_seed(0)
    settings, files = _learn_vocabulary_files(directory, model_keys)
    head = build_head(settings, LOG_MEL_SPEC, files).eval()
    return head, torch.randn(len(FRAME_COUNTS), 70, 1, 80)


def to_head_inputs(head, states, frame_counts):
    """Pack padded `states` if `head` takes packed ones. Otherwise their padding keeps its random values."""
    if not head.takes_packed_states:
        return states, frame_counts
    return head.convert_states(PackedBatch.from_padded(states, frame_counts))


def _get_vocabulary_class(settings):
    return Prompt if settings.kind == "speech_llm" else TranslatorVocabulary


def _learn_vocabulary_files(directory, model_keys):
    if directory.name in DECODER_FAMILIES:
        language = get_target_language(directory.name)
        fields = {"kind": "translator", "text_decoder": str(directory), "target_language": language}
    else:
        fields = {"kind": "speech_llm", "llm": str(directory), "projector": {"width": 16}}
    settings = parse_model_settings({"encoder": "log-mel", **fields, **model_keys})
    return settings, _get_vocabulary_class(settings).learn(settings, make_texts(TRANSLATIONS), LOG_MEL_SPEC, Path())
