"""The result of `panurge evaluate`, which `panurge compare` can read back."""

from pathlib import Path

from pydantic import BaseModel

from panurge.results.metrics import GREEDY_PREFIX, METRIC_NAMES, serialize_hypothesis_files
from panurge.results.schemas import SplitScores
from panurge_models.errors import InputError
from panurge_models.records import Record
from panurge_models.settings import DecodeSettings


class Hypothesis(BaseModel):
    id: str
    hypothesis: str
    reference: str
    greedy: str | None = None
    """The hypothesis without the language model, if there is one."""


class EvaluationResult(SplitScores, Record):
    system: str
    split: str
    segmentation: str
    about_corpus: str
    shuffled_audio: bool
    decode: DecodeSettings
    has_lm: bool
    lm_excludes_split: bool | None
    """Whether this split was removed from the language model's text. None if that is unknown."""
    hypotheses: list[Hypothesis]
    trained_on_count: int | None = None
    """The number of utterances that recur in the model's training data. None if that is unknown."""

    @property
    def warning(self) -> str | None:
        warnings = []
        if self.trained_on_count:
            warnings.append(f"The model was trained on {self.trained_on_count} of these {self.utterances} utterances.")
        if self.has_lm and not self.lm_excludes_split:
            warnings.append("The language model is not known to be cleaned of this split, and may have seen its text.")
        return " ".join(warnings) or None

    def format_summary(self) -> str:
        """Return the protocol, each score with its signature, and any warning, one on each line."""
        protocol = f"{self.utterances} utterances, {self.segmentation} segments, beam {self.decode.beam_size}"
        if self.shuffled_audio:
            protocol += ", audio shuffled"
        lines = [f"{self.split}: {protocol}. {self.about_corpus}".strip()]
        for metric, score in self.scores.items():
            lines.append(f"{METRIC_NAMES[metric]} {score:.2f}  {self.signatures[metric]}")
        if self.warning:
            lines.append(self.warning)
        if self.trained_on_count is not None:
            lines.append(
                "Overlap with training data was checked by whole sentences: "
                "a text inside a longer training sentence is not detected."
            )
        return "\n".join(lines)

    def write(self, directory: Path) -> None:
        """Write the ids, hypotheses and references as text files, and this record as JSON, in `directory`."""
        ids = [row.id for row in self.hypotheses]
        references = [row.reference for row in self.hypotheses]
        passes = {"": [row.hypothesis for row in self.hypotheses]}
        if self.decode.lm:
            passes[GREEDY_PREFIX] = [row.greedy or "" for row in self.hypotheses]
        stem = f"{self.split}-shuffled" if self.shuffled_audio else self.split
        files = serialize_hypothesis_files(stem, ids, passes, references)
        files[f"{stem}.json"] = self.to_bytes()
        try:
            directory.mkdir(parents=True, exist_ok=True)
            for file_name, data in files.items():
                (directory / file_name).write_bytes(data)
        except OSError as error:
            raise InputError(f"{directory} cannot be written: {error.strerror}.") from error
