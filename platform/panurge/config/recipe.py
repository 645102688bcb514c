"""A configuration's `train` section with every default resolved: all lengths in updates, and a concrete precision."""

import math
from collections.abc import Iterator
from typing import Any, Literal

from panurge.config.applicability import ENCODER_TRAINING_KEYS, FREEZE_KEYS, is_always_frozen
from panurge.config.configuration import Configuration
from panurge.config.mistakes import JobFileError, Mistake
from panurge.config.schema.job import Augment, Schedule, Train
from panurge_models.encoders.spec import Precision
from panurge_models.settings import Settings

_MAX_DEFAULT_EVAL_INTERVAL = 1000
_WARMUP_KEYS = ("train.warmup_updates", "train.warmup_epochs")
_HOLD_KEYS = ("train.hold_updates", "train.hold_epochs")
_EVAL_INTERVAL_KEYS = ("train.eval_every_updates", "train.eval_every_epochs")
# Every length's default follows from these keys.
_TOTAL_LENGTH_KEYS = ("train.max_updates", "train.max_epochs", "model.kind", "model.init_from")


class Recipe(Settings):
    """The resolved training settings. Field names and defaults are hashed into trial ids, and must not change."""

    effective_batch: int | None
    effective_batch_seconds: float | None
    max_updates: int
    learning_rate: float
    text_learning_rate: float | None = None
    schedule: Schedule
    warmup_updates: int
    hold_updates: int
    freeze_encoder_updates: int
    """Equal to `max_updates` if the encoder is never unfrozen."""
    encoder_learning_rate: float
    encoder_warmup_updates: int
    tune_encoder_layers: int | Literal["all"]
    freeze_convolutions: bool
    label_smoothing: float
    weight_decay: float
    adam_eps: float
    clip_norm: float
    augment: Augment
    precision: Precision
    eval_every_updates: int
    checkpoint_every_updates: int
    checkpoint_every_minutes: float = 5.0
    select_by: str
    patience: int | None
    average_checkpoints: int = 1
    average_of: Literal["best", "last"] = "best"
    guard: bool = True
    max_rollbacks: int = 3

    @property
    def unfreezes_encoder(self) -> bool:
        return self.freeze_encoder_updates < self.max_updates

    @property
    def warmup_end_update(self) -> int:
        """The update at which both the main warm-up and the encoder's have ended."""
        if not self.unfreezes_encoder:
            return self.warmup_updates
        return max(self.warmup_updates, self.freeze_encoder_updates + self.encoder_warmup_updates)

    def get_identity_fields(self) -> dict[str, Any]:
        """Return the fields that determine the trained weights, for the trial id.

        Fields at the schema's default are left out, so that adding a key changes no existing id.
        """
        fields = self.model_dump(exclude={"checkpoint_every_updates", "checkpoint_every_minutes", "augment"})
        changed_fields = {name: value for name, value in fields.items() if value != Train.model_fields[name].default}
        return changed_fields | self.augment.model_dump(exclude_defaults=True)


def make_recipe(configuration: Configuration, updates_per_epoch: float, precision: Precision) -> Recipe:
    """Resolve the `train` section of `configuration`, or raise if its lengths leave one of its keys without effect."""
    recipe = _resolve_recipe(configuration, updates_per_epoch, precision)
    if mistakes := list(_iterate_length_mistakes(recipe, configuration)):
        raise JobFileError(*mistakes)
    return recipe


def find_length_mistakes(configuration: Configuration) -> list[Mistake]:
    """Return the mistakes that `make_recipe` would raise, if they can be found without the size of the corpus."""
    if any(key.endswith("_epochs") for key in configuration.key_locations):
        return []
    recipe = _resolve_recipe(configuration, updates_per_epoch=1, precision="fp32")
    return list(_iterate_length_mistakes(recipe, configuration))


def _resolve_recipe(configuration: Configuration, updates_per_epoch: float, precision: Precision) -> Recipe:
    train = configuration.job.train

    def resolve_length(name: str, default: int) -> int:
        """Return `NAME_epochs` or `NAME_updates` in updates. A positive length is at least one update."""
        epochs = getattr(train, f"{name}_epochs")
        if epochs is not None:
            return max(round(epochs * updates_per_epoch), int(epochs > 0))
        updates = getattr(train, f"{name}_updates")
        return default if updates is None else updates

    max_updates = resolve_length("max", train.max_updates)
    tenth = max_updates // 10
    warmup_updates = resolve_length("warmup", tenth)
    hold_updates = 0
    if train.schedule == "three_stage":
        hold_updates = resolve_length("hold", max(0, min(4 * tenth, max_updates - warmup_updates - 1)))
    frozen_updates = max_updates
    if not is_always_frozen(configuration.job):
        frozen_updates = min(max_updates, resolve_length("freeze_encoder", tenth))
    trains_encoder = frozen_updates < max_updates
    eval_interval = resolve_length("eval_every", min(_MAX_DEFAULT_EVAL_INTERVAL, max(1, tenth)))

    resolved_fields = {
        "effective_batch": None if train.effective_batch_seconds else train.effective_batch,
        "max_updates": max_updates,
        "text_learning_rate": None if train.text_learning_rate == train.learning_rate else train.text_learning_rate,
        "warmup_updates": warmup_updates,
        "hold_updates": hold_updates,
        "freeze_encoder_updates": frozen_updates,
        "encoder_warmup_updates": resolve_length("encoder_warmup", tenth) if trains_encoder else 0,
        "tune_encoder_layers": train.tune_encoder_layers if trains_encoder else "all",
        "precision": precision,
        "eval_every_updates": eval_interval,
        "checkpoint_every_updates": resolve_length("checkpoint_every", eval_interval),
        "patience": None if train.patience == "never" else train.patience,
    }
    return Recipe.model_validate({name: getattr(train, name) for name in Recipe.model_fields} | resolved_fields)


def _iterate_length_mistakes(recipe: Recipe, configuration: Configuration) -> Iterator[Mistake]:
    """Yield a mistake for each key that `configuration` sets and that the lengths in `recipe` contradict."""

    def list_mistakes(keys: tuple[str, ...], problem: str, depends_on: tuple[str, ...]) -> list[Mistake]:
        return [
            Mistake(configuration.key_locations[key], f"{key} {problem}", depends_on=depends_on + _TOTAL_LENGTH_KEYS)
            for key in keys
            if key in configuration.key_locations
        ]

    if not recipe.unfreezes_encoder:
        problem = (
            f"has no effect: training ends at update {recipe.max_updates}, with the encoder still frozen. "
            "Lower train.freeze_encoder_updates, or set this key to null."
        )
        yield from list_mistakes(ENCODER_TRAINING_KEYS, problem, FREEZE_KEYS)

    schedule_keys = (*_HOLD_KEYS, *_WARMUP_KEYS)
    if recipe.schedule == "inverse_sqrt":
        if not recipe.warmup_updates:
            problem = (
                "is 0, so inverse_sqrt would divide the learning rate by 10 within 100 updates. "
                "Raise it, or set train.schedule to cosine."
            )
            yield from list_mistakes(_WARMUP_KEYS, problem, ("train.schedule",))
    elif recipe.warmup_updates + recipe.hold_updates >= recipe.max_updates:
        problem = (
            f"leaves no time for the {recipe.schedule} decay: training ends at update {recipe.max_updates}. Shorten it."
        )
        # Shortening either length is enough, so only one is reported.
        yield from list_mistakes(schedule_keys, problem, ("train.schedule", *schedule_keys))[:1]

    evaluation_count = math.ceil(recipe.max_updates / recipe.eval_every_updates)
    if recipe.average_checkpoints > evaluation_count:
        noun = "evaluation" if evaluation_count == 1 else "evaluations"
        problem = f"is more than training's {evaluation_count} {noun}. Lower it, or lower train.eval_every_updates."
        yield from list_mistakes(("train.average_checkpoints",), problem, _EVAL_INTERVAL_KEYS)
