"""The keys of a training job. Editors show the field docstrings to users.

A trial's id leaves out the keys that have their default value, so a default must never change: add a key instead.
"""

import operator
from functools import reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from panurge.config.schema.data import Data
from panurge.config.schema.label import JobName, LabelJob
from panurge.config.schema.sweep import Reporting, Sweep
from panurge_models.encoders.spec import Precision
from panurge_models.kinds import KINDS
from panurge_models.settings import (
    Count,
    DecodeSettings,
    Fraction,
    ModelSettings,
    PositiveCount,
    PositiveFloat,
    SettingError,
    Settings,
)

Schedule = Literal["inverse_sqrt", "three_stage", "cosine"]
Epochs = Annotated[float, Field(ge=0)]
GpuType = Annotated[str, Field(min_length=1)]
JsonSchema = dict[str, Any]
if TYPE_CHECKING:
    AnyModel = ModelSettings
else:  # installed packages can add kinds, so the union is built at run time
    AnyModel = reduce(operator.or_, (kind.settings for kind in KINDS.values()))

_LENGTH_NAMES = ("max", "warmup", "hold", "freeze_encoder", "encoder_warmup", "eval_every", "checkpoint_every")
# Pairs of `train` keys that set one quantity in two units. A job may set only one of each pair.
EQUIVALENT_KEYS = [
    ("effective_batch", "effective_batch_seconds"),
    *((f"{name}_updates", f"{name}_epochs") for name in _LENGTH_NAMES),
]


class SpecAugment(Settings):
    time_masks: Annotated[Count, Field(le=100)] = 0
    """The number of time masks on the encoder's input, applied even while it is frozen. Sténo's default is 10."""
    time_share: Fraction = 0.04
    """The maximum width of a time mask, as a fraction of the utterance."""
    frequency_masks: Annotated[Count, Field(le=100)] = 0
    """The number of frequency masks. Sténo's default is 2."""
    frequency_bins: PositiveCount = 27
    """The maximum width of a frequency mask, in bins."""

    @property
    def is_enabled(self) -> bool:
        return bool(self.time_masks or self.frequency_masks)


class Augment(Settings):
    time_mask: Fraction = 0.05
    """The fraction of frames that are masked."""
    time_mask_seconds: PositiveFloat = 0.2
    """The length of one masked span, in seconds."""
    frequency_mask: Fraction = 0.0
    """The fraction of channels that are masked, in bands of 1/16 of the channels."""
    spec_augment: SpecAugment = SpecAugment()
    """SpecAugment, which replaces `time_mask` and `frequency_mask`."""
    speeds: Annotated[list[Annotated[float, Field(ge=0.5, le=2)]], Field(min_length=1, max_length=9)] = [1.0]
    """Speed perturbation factors, such as [0.9, 1.0, 1.1]. One is sampled for each utterance in each epoch."""


class Train(Settings):
    effective_batch: Annotated[PositiveCount, Field(le=65_536)] = 64
    """The number of utterances in one update, summed over all workers and gradient accumulation steps."""
    effective_batch_seconds: PositiveFloat | None = None
    """The mean seconds of audio in one update, instead of `effective_batch`."""
    max_updates: PositiveCount = 12_000
    """The number of optimizer updates, unless early stopping (`patience`) ends training first."""
    max_epochs: PositiveFloat | None = None
    """The length of training in epochs, instead of `max_updates`."""
    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate of the layers above the encoder."""
    text_learning_rate: PositiveFloat | None = None
    """The peak learning rate of an LLM or text decoder. Default: `learning_rate` with LoRA, or else a tenth of it."""
    schedule: Schedule = "inverse_sqrt"
    """The learning rate's decay after warm-up. `three_stage` and `cosine` end at 5% of the peak."""
    warmup_updates: Count | None = None
    """The length of the linear learning rate warm-up from zero. Default: a tenth of training."""
    warmup_epochs: Epochs | None = None
    """The length of the warm-up in epochs, instead of `warmup_updates`."""
    hold_updates: Count | None = None
    """With the `three_stage` schedule, the number of updates at the peak learning rate. Default: 40% of training."""
    hold_epochs: Epochs | None = None
    """The time at the peak learning rate in epochs, instead of `hold_updates`."""
    freeze_encoder_updates: Count | Literal["always"] | None = None
    """The number of updates before the encoder is unfrozen. Default: a tenth of training; `always` for a speech LLM."""
    freeze_encoder_epochs: Epochs | Literal["always"] | None = None
    """The number of epochs before the encoder is unfrozen, instead of `freeze_encoder_updates`."""
    encoder_learning_rate: PositiveFloat = 3e-5
    """The encoder's peak learning rate."""
    encoder_warmup_updates: Count | None = None
    """The length of the encoder's own warm-up, which starts when it is unfrozen. Default: a tenth of training."""
    encoder_warmup_epochs: Epochs | None = None
    """The length of the encoder's warm-up in epochs, instead of `encoder_warmup_updates`."""
    tune_encoder_layers: PositiveCount | Literal["all"] = "all"
    """The number of top encoder layers to unfreeze. Sténo's default is 2."""
    freeze_convolutions: bool = True
    """Keep the encoder's convolutional front end frozen when the rest is unfrozen."""
    label_smoothing: Fraction = 0.1
    """The label smoothing of the cross-entropy loss."""
    weight_decay: Annotated[float, Field(ge=0, le=1)] = 0.01
    """AdamW's weight decay, which applies to weight matrices only."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    clip_norm: PositiveFloat = 1.0
    """The maximum gradient norm of an update. A larger gradient is scaled down to it."""
    augment: Augment = Augment()
    """Data augmentation."""
    precision: Literal["auto"] | Precision = "auto"
    """The training precision. `auto` is bf16 where the hardware has it, or else fp16 on a GPU and fp32 on a CPU."""
    eval_every_updates: PositiveCount | None = None
    """The interval between greedy evaluations on dev. Default: a tenth of training, and at most 1000 updates."""
    eval_every_epochs: PositiveFloat | None = None
    """The evaluation interval in epochs, instead of `eval_every_updates`."""
    checkpoint_every_updates: PositiveCount | None = None
    """The interval between checkpoints. One is also written at each evaluation, and when the encoder is unfrozen."""
    checkpoint_every_epochs: PositiveFloat | None = None
    """The checkpoint interval in epochs, instead of `checkpoint_every_updates`."""
    checkpoint_every_minutes: PositiveFloat = 5.0
    """The maximum time between two checkpoints, in minutes."""
    select_by: Literal["bleu", "chrf", "wer", "cer"] = "bleu"
    """The dev metric that selects the best checkpoint and ranks configurations. Sténo's default is wer."""
    patience: PositiveCount | Literal["never"] = 10
    """Stop early after this many evaluations without improvement, counted once both warm-ups have ended."""
    average_checkpoints: Annotated[PositiveCount, Field(le=50)] = 1
    """Average the weights of this many evaluated checkpoints. The average is kept if it beats the best one on dev."""
    average_of: Literal["best", "last"] = "best"
    """Whether to average the best checkpoints or the last ones."""
    guard: bool = True
    """Skip updates that spike and, if training collapses, roll back to a good checkpoint with lower learning rates."""
    max_rollbacks: Annotated[Count, Field(le=20)] = 3
    """The maximum number of rollbacks. One more collapse ends the trial."""

    @model_validator(mode="after")
    def _validate_equivalent_keys(self) -> Self:
        for first, second in EQUIVALENT_KEYS:
            if {first, second} <= self.model_fields_set:
                raise SettingError(second, f"train.{first} sets the same quantity. Keep one of the two")
        return self


class Cluster(Settings):
    workers: PositiveCount | Annotated[list[PositiveCount], Field(min_length=2, max_length=2)] = 1
    """The number of workers of one trial, or a range [min, max]. On a cluster with GPUs, each takes one."""
    gpu: GpuType | Annotated[list[GpuType], Field(min_length=1)] | None = None
    """The type of GPU to use, such as A100, or a list of types. Default: any."""
    gpu_fraction: Annotated[float, Field(ge=0.05, le=1)] = 1.0
    """The fraction of a GPU, and of its memory, that a trial with one worker takes."""
    max_gpus: PositiveCount | None = None
    """The maximum number of GPUs that the job uses at once. Default: all."""
    zero_stage: Annotated[Count, Field(le=3)] = 1
    """DeepSpeed's ZeRO stage: 1 shards the optimizer state across workers, 2 also the gradients, 3 also the weights."""
    micro_batch_seconds: PositiveFloat | Literal["auto"] = "auto"
    """The maximum seconds of audio in one forward pass. `auto` uses one pass an update on each worker, if that fits."""
    kernels: Literal["auto", "reference"] = "auto"
    """`reference` turns off compilation, CUDA graphs and specialised kernels."""
    activation_checkpointing: bool = False
    """Save memory by recomputing each layer's activations in the backward pass."""
    offload_optimizer: bool = False
    """Save GPU memory by keeping the optimizer state in host memory, and running its step on the CPU."""

    @property
    def min_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[0]

    @property
    def max_workers(self) -> int:
        return self.workers if isinstance(self.workers, int) else self.workers[1]

    def get_effective_zero_stage(self, worker_count: int) -> int:
        """Return the ZeRO stage to run with on `worker_count` workers."""
        # One worker has nothing to shard, and ZeRO-1 would still copy all weights and gradients at each update.
        if worker_count == 1 and self.zero_stage == 1 and not self.offload_optimizer:
            return 0
        return self.zero_stage

    @model_validator(mode="after")
    def _validate_key_combinations(self) -> Self:
        if self.min_workers > self.max_workers:
            raise SettingError("workers", f"write the minimum first, as in [{self.max_workers}, {self.min_workers}]")
        if self.gpu_fraction < 1 and self.max_workers > 1:
            raise SettingError("gpu_fraction", "two workers of a trial cannot share a GPU. Set cluster.workers to 1")
        if self.max_gpus and self.max_gpus < self.min_workers:
            raise SettingError("max_gpus", f"one trial takes {self.min_workers}. Lower cluster.workers")
        if self.offload_optimizer and not self.zero_stage:
            raise SettingError("offload_optimizer", "it needs a cluster.zero_stage of 1 or more")
        return self


class Job(Settings):
    name: JobName
    """The job's name in `report`, `pull` and other commands: letters, digits, dots, hyphens and underscores."""
    storage: str | None = None
    """The store for checkpoints and results: a directory or s3://bucket/prefix. Default: PANURGE_STORAGE, or ./runs."""
    data: Data
    """The corpora to train and score on."""
    model: Annotated[AnyModel, Field(discriminator="kind")]
    train: Train = Train()
    """Optimization, evaluation and checkpointing."""
    decode: DecodeSettings = DecodeSettings()
    """Decoding, for the final dev and test scores."""
    cluster: Cluster = Cluster()
    """The resources of each trial. These keys affect its speed, not its id."""
    sweep: Sweep = Sweep()
    """The seeds and the hyperparameter search."""
    report: Reporting = Reporting()
    """Published scores and prices to show in the report."""

    @model_validator(mode="after")
    def _validate_selection_metric(self) -> Self:
        metrics = self.model.purpose.metrics
        if self.train.select_by not in metrics:
            message = (
                f"this {self.model.kind} model is ranked by {' or '.join(metrics[:2])}, not {self.train.select_by}"
            )
            raise SettingError("train.select_by", message)
        return self

    @model_validator(mode="after")
    def _validate_references(self) -> Self:
        metrics = self.model.purpose.metrics
        greedy_metrics = [f"greedy_{metric}" for metric in metrics] if self.model.TAKES_LM else []
        # Whether `first` truncates a set is known only once the corpus is read, so both names are accepted.
        set_names = {
            test_set.get_display_name(is_truncated)
            for test_set in self.data.test_sets
            for is_truncated in (False, bool(test_set.first))
        }
        for reference in self.report.references or ():
            if reference.metric and reference.metric not in (*metrics, *greedy_metrics):
                raise SettingError("report.references", f"its metric is {' or '.join(metrics)}, not {reference.metric}")
            if reference.set and reference.set not in {"dev", *set_names}:
                message = f"the job has no set {reference.set}. It has {', '.join(sorted(set_names))}"
                raise SettingError("report.references", message)
        return self


def build_json_schema() -> JsonSchema:
    """Return the JSON Schema that editors use to complete and check a job file.

    It describes one file as users write it, whereas `Job` describes the result of merging files and overrides.
    """
    schema = Job.model_json_schema()
    schema["$defs"]["Label"] = LabelJob.model_json_schema()["$defs"]["Label"]
    schema["properties"]["label"] = {"$ref": "#/$defs/Label", "description": "Makes this a labelling job."}
    # Without `model.kind`, which the base file may set, several kinds match.
    schema["properties"]["model"] = {"anyOf": schema["properties"]["model"]["oneOf"]}
    _allow_short_forms(schema["$defs"])
    for section in (schema, *schema["$defs"].values()):
        _make_keys_optional(section)

    schema["properties"]["extends"] = {"type": "string", "description": "A job file whose keys this one inherits."}
    stage_sections = {name: schema["properties"][name] for name in ("data", "model", "train")}
    schema["properties"]["stages"] = {
        "type": ["object", "null"],
        "description": "Training stages by name, in order. Each starts from the previous stage's best checkpoint.",
        "additionalProperties": {
            "type": ["object", "null"],
            "additionalProperties": False,
            "properties": stage_sections,
        },
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "Panurge job"}


def _allow_short_forms(definitions: dict[str, JsonSchema]) -> None:
    """Accept a bare string where loading expands it to a list, to a list item or to the contents of a file."""
    label_keys = definitions["Label"]["properties"]
    for name in ("recordings", "held_out"):
        label_keys[name] = {"description": label_keys[name]["description"], "type": ["array", "string"]}
    definitions["Sweep"]["properties"]["space"] |= {
        "type": ["object", "string", "array"],
        "additionalProperties": {"type": ["array", "object", "null"]},
    }
    for name in ("MixedCorpus", "TestSet", "FusedEncoder"):
        definitions[name]["type"] = ["object", "string"]
    definitions["Data"]["properties"]["test"]["anyOf"].append({"type": "string"})
    for definition in definitions.values():
        if "fuse" in definition["properties"]:
            definition["properties"]["fuse"]["type"] = ["array", "string"]


def _make_keys_optional(section: JsonSchema) -> None:
    """Let a file leave any key of `section` to the file that it extends, or clear it with null."""
    section.pop("required", None)
    for name, key_schema in section["properties"].items():
        # Editors show these only at the top level of a key's schema.
        annotations = {field: key_schema.pop(field) for field in ("description", "default") if field in key_schema}
        section["properties"][name] = {"anyOf": [key_schema, {"type": "null"}], **annotations}
