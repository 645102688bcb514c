"""Finds the keys that have no effect, given the job's other keys. A job must not set one that no configuration uses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from panurge.config.schema.job import Job
from panurge_models.encoders.spec import LOG_MEL
from panurge_models.pretrained.references import TEXT_MODEL_ROLE
from panurge_models.settings import FRACTION_MASK_KEYS
from panurge_models.steno.lm_files import NGRAM_WEIGHT_KEYS, RESCORING_KEYS

FREEZE_KEYS = ("train.freeze_encoder_updates", "train.freeze_encoder_epochs")
ENCODER_TRAINING_KEYS = (
    "train.encoder_learning_rate",
    "train.encoder_warmup_updates",
    "train.encoder_warmup_epochs",
    "train.freeze_convolutions",
    "train.tune_encoder_layers",
)
_SPEC_AUGMENT = "train.augment.spec_augment"


@dataclass(frozen=True)
class Inapplicability:
    """Keys that have no effect, and why."""

    keys: Iterable[str]
    reason: str
    depends_on: tuple[str, ...]
    """The keys or sections whose values make `keys` inapplicable."""


def is_always_frozen(job: Job) -> bool:
    freeze_lengths = (job.train.freeze_encoder_updates, job.train.freeze_encoder_epochs)
    return "always" in freeze_lengths or job.model.encoder == LOG_MEL or bool(job.model.frozen_encoder_reason)


def find_inapplicable_keys(job: Job) -> dict[str, Inapplicability]:
    """Return the keys that would have no effect on `job`, whether it sets them or not."""
    finders = (_find_in_encoder, _find_in_training, _find_in_augmentation, _find_in_decoding, _find_in_sweep)
    # Of several reasons for one key the last is kept, so each finder yields the most specific one last.
    inapplicable = {key: finding for find in finders for finding in find(job) for key in finding.keys}
    for key, reason in job.model.idle_keys(has_lm=bool(job.decode.lm)).items():
        inapplicable[key] = Inapplicability([key], reason, ("model", "decode.lm"))
    return inapplicable


def _find_in_encoder(job: Job) -> Iterator[Inapplicability]:
    model = job.model
    if job.train.tune_encoder_layers != "all":
        reason = "train.tune_encoder_layers unfreezes only the top layers"
        yield Inapplicability(["train.freeze_convolutions"], reason, ("train.tune_encoder_layers",))
    if is_always_frozen(job):
        yield Inapplicability(ENCODER_TRAINING_KEYS, "the encoder is always frozen", FREEZE_KEYS)

    # `always` agrees with an encoder that cannot train, so it is accepted.
    unfreezing_keys = [key for key in FREEZE_KEYS if getattr(job.train, key.removeprefix("train.")) != "always"]
    if reason_not_trainable := model.frozen_encoder_reason:
        yield Inapplicability([*ENCODER_TRAINING_KEYS, *unfreezing_keys], reason_not_trainable, ("model",))
    if model.encoder == LOG_MEL:
        keys = [*ENCODER_TRAINING_KEYS, *unfreezing_keys, "model.encoder_layer", "model.encoder_revision"]
        yield Inapplicability(keys, "log-mel has no weights and no layers", ("model.encoder",))
    elif model.encoder.startswith("/") and not model.init_from:
        yield Inapplicability(["model.encoder_revision"], "the encoder is a directory", ("model.encoder",))


def _find_in_training(job: Job) -> Iterator[Inapplicability]:
    train = job.train
    text_model = job.model.parts.get(TEXT_MODEL_ROLE)
    if text_model and text_model.name.startswith("/") and not job.model.init_from:
        yield Inapplicability([f"{text_model.key}_revision"], f"{text_model.key} is a directory", (text_model.key,))
    if not job.model.tunes_text_model:
        yield Inapplicability(["train.text_learning_rate"], "no LLM or text decoder trains", ("model",))
    if train.schedule != "three_stage":
        reason = f"train.schedule is {train.schedule}, and only three_stage holds the learning rate"
        yield Inapplicability(["train.hold_updates", "train.hold_epochs"], reason, ("train.schedule",))
    if train.average_checkpoints == 1:
        yield Inapplicability(["train.average_of"], "train.average_checkpoints is 1", ("train.average_checkpoints",))
    if not train.guard:
        yield Inapplicability(["train.max_rollbacks"], "train.guard is false", ("train.guard",))


def _find_in_augmentation(job: Job) -> Iterator[Inapplicability]:
    augment = job.train.augment
    depends_on = ("train.augment",)  # a kind's defaults for the masks depend on which of them the job sets
    if not augment.time_mask:
        yield Inapplicability(["train.augment.time_mask_seconds"], "train.augment.time_mask is 0", depends_on)
    if augment.spec_augment.is_enabled:
        yield Inapplicability(FRACTION_MASK_KEYS, f"{_SPEC_AUGMENT} samples the masks", depends_on)
    if not augment.spec_augment.time_masks:
        yield Inapplicability([f"{_SPEC_AUGMENT}.time_share"], f"{_SPEC_AUGMENT}.time_masks is 0", depends_on)
    if not augment.spec_augment.frequency_masks:
        yield Inapplicability([f"{_SPEC_AUGMENT}.frequency_bins"], f"{_SPEC_AUGMENT}.frequency_masks is 0", depends_on)


def _find_in_decoding(job: Job) -> Iterator[Inapplicability]:
    decode = job.decode
    if reason_for_no_lm := job.model.lm_unsupported_reason:
        yield Inapplicability(["decode.lm"], reason_for_no_lm, ("model",))
    if not decode.lm:
        keys = [f"decode.{name}" for name in (*NGRAM_WEIGHT_KEYS, *RESCORING_KEYS)]
        yield Inapplicability(keys, "there is no decode.lm", ("decode.lm",))
    elif decode.llm_weight == 0:
        yield Inapplicability(["decode.llm_bonus", "decode.n_best"], "decode.llm_weight is 0", ("decode.llm_weight",))
    if not job.model.can_decode_jointly:
        reason = "it is for a translator with model.translation_ctc_weight"
        yield Inapplicability(["decode.ctc_weight"], reason, ("model",))
    if decode.beam_size == 1:
        yield Inapplicability(["decode.length_penalty"], "a beam of 1 is greedy", ("decode.beam_size", "decode.lm"))


def _find_in_sweep(job: Job) -> Iterator[Inapplicability]:
    sweep = job.sweep
    if not sweep.is_sampled:
        reason = "sweep.search is grid, and a grid tries them all"
        yield Inapplicability(["sweep.configurations"], reason, ("sweep.search",))
    if not sweep.is_sampled_in_batches:
        reason = "only Optuna, or a random search with sweep.max_gpu_hours, samples in batches"
        yield Inapplicability(["sweep.parallel"], reason, ("sweep.search", "sweep.max_gpu_hours"))
    if not sweep.has_finalists:
        reason = "neither sweep.halving nor sweep.search_seeds is set"
        yield Inapplicability(["sweep.finalists"], reason, ("sweep.halving", "sweep.search_seeds"))
    if sweep.initial_seed_count >= len(sweep.seeds):
        yield Inapplicability(["sweep.search_seeds"], "sweep.seeds has no more for the finalists", ("sweep.seeds",))
    if not job.report.gpu_hour_price:
        yield Inapplicability(["report.currency"], "there is no report.gpu_hour_price", ("report.gpu_hour_price",))
