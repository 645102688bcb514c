"""The kind's job keys and its entry point. This is imported to validate any job file, so it must not import torch."""

from collections.abc import Mapping
from typing import Any, Literal

from panurge_models.kinds import Kind
from panurge_models.settings import TRANSCRIPTION, ModelSettings, PositiveCount, Purpose

CHARACTERS_FILE = "characters.json"


class GruCtcSettings(ModelSettings):
    kind: Literal["gru_ctc"]
    """The kind of model."""
    width: PositiveCount = 128
    """The hidden size of the GRU, in each direction."""

    @property
    def purpose(self) -> Purpose:
        return TRANSCRIPTION

    @property
    def vocabulary_files(self) -> tuple[str, ...]:
        return (CHARACTERS_FILE,)

    @classmethod
    def job_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return this kind's defaults for keys outside `model`."""
        return {"train.select_by": "wer", "train.label_smoothing": 0.0, "decode.beam_size": 1}

    def idle_keys(self, has_lm: bool) -> dict[str, str]:
        """Return the keys that a job must not set, each with the reason that it would have no effect."""
        keys = ["train.label_smoothing", "decode.beam_size", "decode.length_penalty"]
        return dict.fromkeys(keys, "gru_ctc is trained by CTC and decoded greedily")


KIND = Kind(GruCtcSettings, vocabulary="panurge_example.head:Characters", head="panurge_example.head:GruCtc")
