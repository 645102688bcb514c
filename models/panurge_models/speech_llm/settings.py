"""The `model` keys of a job whose kind is `speech_llm`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from panurge_models.settings import PURPOSES, Name, PositiveCount, Purpose, Settings
from panurge_models.writing.settings import Tuning, WritingSettings

PROMPT_FILE = "prompt.json"
_PromptText = Annotated[str, Field(max_length=10_000)]


class ProjectorSettings(Settings):
    stack_frames: PositiveCount = 5
    """The number of encoder frames that are stacked into one position of the LLM."""
    width: PositiveCount = 2048
    """The size of the projector's hidden layer."""


class SpeechLlmSettings(WritingSettings):
    TEXT_MODEL_KEY: ClassVar[str] = "llm"

    kind: Literal["speech_llm"]
    """The kind of model."""
    llm: Name
    """The Hub id or directory of a causal LLM."""
    llm_revision: str | None = None
    """The Hub branch, tag or commit of the LLM. Default: main."""
    task: Literal["translate", "transcribe"] = "translate"
    """Whether the model is trained on the translations or on the transcripts."""
    instruction: _PromptText | None = None
    """The text after the speech in the user message. Default: "Translate this speech." or "Transcribe this speech."."""
    system_prompt: _PromptText | None = None
    """The system message. Default: that of the LLM's chat template, if it has one."""
    projector: ProjectorSettings = ProjectorSettings()
    tuning: Tuning = "frozen"
    """Which weights of the LLM train: none, LoRA adapters, or all."""

    @property
    def purpose(self) -> Purpose:
        return PURPOSES[self.task]

    @property
    def vocabulary_files(self) -> tuple[str, ...]:
        return (PROMPT_FILE,)

    @classmethod
    def job_defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            "train.learning_rate": 1e-4,
            "train.freeze_encoder_updates": "always",
            "train.label_smoothing": 0.0,
            "train.select_by": "wer" if given.get("model.task") == "transcribe" else "bleu",
        }
        return defaults | super().job_defaults({**defaults, **given})
