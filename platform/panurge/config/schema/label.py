"""The keys of a labelling job. Editors show the field docstrings to users."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from panurge.config.schema.data import Columns, Layout, PathOrUri
from panurge_models.settings import PositiveCount, SettingError, Settings

JobName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,99}$")]
_TEACHER_KEYS = ("max_cer", "min_confidence", "min_seconds", "max_seconds")


class Label(Settings):
    recordings: Annotated[list[PathOrUri], Field(min_length=1)] | None = None
    """Directories or s3:// prefixes that are searched recursively for audio and video files."""
    corpus: PathOrUri | None = None
    """A corpus to relabel, instead of `recordings`. Without `teachers`, its training transcripts get punctuation."""
    layout: Layout | None = None
    """The layout of `label.corpus`. Default: detected."""
    held_out: list[PathOrUri]
    """Corpora whose dev and test utterances are excluded from the output. Write [] for none."""
    held_out_layout: Layout | None = None
    """The layout of every corpus in `label.held_out`. Default: detected."""
    teachers: Annotated[list[PathOrUri], Field(min_length=2, max_length=2)] | None = None
    """Two ASR models, as Hub ids or directories. The first supplies the confidence, and the second the transcript."""
    language: Annotated[str, Field(pattern=r"^[a-z]{2,3}$")] | None = None
    """The ISO code of the speech. Default: the language that the layout of `label.corpus` or the teachers declare."""
    max_cer: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The maximum character error rate between the teachers' transcripts, ignoring case and punctuation."""
    min_confidence: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The minimum geometric mean of the first teacher's token probabilities."""
    min_seconds: Annotated[float, Field(ge=0.1)] = 1.0
    """Clips shorter than this are dropped."""
    max_seconds: Annotated[float, Field(ge=2, le=30)] = 20.0
    """Recordings longer than this are split at their quietest points."""
    punctuation: PathOrUri | None = None
    """An instruction-tuned LLM that restores case and punctuation in all-lowercase or all-uppercase transcripts."""
    keep_unrestored: bool = False
    """If the LLM changes a clip's words, keep the clip with its unpunctuated transcript instead of dropping it."""
    columns: Columns = Columns()
    output: PathOrUri | None = None
    """The directory or s3:// prefix of the output corpus. Default: corpora/NAME in the store."""

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if bool(self.recordings) == bool(self.corpus):
            raise SettingError("recordings", "set exactly one of label.recordings and label.corpus")
        if not self.teachers and (self.recordings or not self.punctuation):
            raise SettingError("teachers", "name two models. Only label.corpus with label.punctuation needs none")
        if self.teachers and self.teachers[0] == self.teachers[1]:
            raise SettingError("teachers", "a model always agrees with itself. Name two different ones")
        if self.layout and not self.corpus:
            raise SettingError("layout", "it has no effect, since there is no label.corpus")
        if self.held_out_layout and not self.held_out:
            raise SettingError("held_out_layout", "it has no effect, since label.held_out is empty")
        for key in _TEACHER_KEYS:
            if key in self.model_fields_set and not self.teachers:
                raise SettingError(key, "it has no effect, since there are no label.teachers")
        if "keep_unrestored" in self.model_fields_set and not self.punctuation:
            raise SettingError("keep_unrestored", "it has no effect, since there is no label.punctuation")
        if self.min_seconds > self.max_seconds / 2:
            raise SettingError("min_seconds", f"it must be {self.max_seconds / 2:g} at most, half of label.max_seconds")
        return self


class LabelCluster(Settings):
    max_gpus: PositiveCount | None = None
    """The maximum number of GPUs that the job uses at once. Default: all."""


class LabelJob(Settings):
    name: JobName
    storage: str
    label: Label
    cluster: LabelCluster = LabelCluster()

    @property
    def output(self) -> str:
        """The URI of the output corpus."""
        return self.label.output or f"{self.storage}/corpora/{self.name}"
