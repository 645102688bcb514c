"""The keys of a job's `sweep` and `report` sections, which are not part of a trial's id.

Editors show the field docstrings to users.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from panurge_models.settings import Count, PositiveCount, PositiveFloat, SettingError, Settings

MAX_TRIALS = 10_000
_DEFAULT_SAMPLE_COUNT = 20


class Sweep(Settings):
    seeds: Annotated[list[Annotated[Count, Field(lt=2**32)]], Field(min_length=1)] = [1]
    """Random seeds. Each configuration is trained once with each seed."""
    space: dict[str, Any] = Field(default_factory=dict)
    """The search space: job keys with a list of values or a range, and lists of named variants. Or files of those."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """`grid` tries every combination. `random` samples some. `optuna` samples near those with good dev scores."""
    configurations: Annotated[PositiveCount, Field(le=MAX_TRIALS)] | None = None
    """The number of configurations to sample. Default: as many as sweep.max_trials allows, or else 20."""
    parallel: PositiveCount = 4
    """The number of configurations sampled at a time, by Optuna or by a random search with sweep.max_gpu_hours."""
    halving: Annotated[PositiveCount, Field(ge=2, le=100)] | None = None
    """The factor N of successive halving: at a few points in training, only the best 1 in N configurations continue."""
    search_seeds: PositiveCount | None = None
    """The number of seeds that every configuration gets. Only the finalists get the other seeds. Default: all."""
    finalists: PositiveCount = 3
    """The number of best configurations that are trained to the end with every seed."""
    max_trials: Annotated[PositiveCount, Field(le=MAX_TRIALS)] | None = None
    """The maximum number of trials in the job."""
    max_gpu_hours: PositiveFloat | None = None
    """The job's budget in GPU hours. Once it is spent, the trials write a checkpoint and stop."""

    @property
    def is_sampled(self) -> bool:
        return self.search != "grid"

    @property
    def is_sampled_in_batches(self) -> bool:
        """Whether the results or the cost of earlier configurations affect the sampling of later ones."""
        return self.search == "optuna" or (self.is_sampled and self.max_gpu_hours is not None)

    @property
    def has_finalists(self) -> bool:
        return bool(self.halving or self.search_seeds)

    @property
    def initial_seed_count(self) -> int:
        """The number of seeds that every configuration gets."""
        return self.search_seeds or len(self.seeds)

    def count_trials(self, configuration_count: int) -> int:
        """Return the number of trials in one stage, including the finalists' additional seeds."""
        additional_seed_count = len(self.seeds) - self.initial_seed_count
        finalist_count = min(configuration_count, self.finalists)
        return configuration_count * self.initial_seed_count + finalist_count * additional_seed_count

    def compute_max_samples(self, stage_count: int) -> int:
        """Return `configurations` or its default, which is at least 1."""
        if self.configurations:
            return self.configurations
        if not self.max_trials:
            return _DEFAULT_SAMPLE_COUNT
        for count in range(self.max_trials, 1, -1):
            if self.count_trials(count) * stage_count <= self.max_trials:
                return count
        return 1

    @model_validator(mode="after")
    def _validate_seeds(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise SettingError("seeds", f"a seed is listed twice in {self.seeds}")
        return self


class Reference(Settings):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    """The label of the published score in the report."""
    score: Annotated[float, Field(ge=0, le=1000)]
    """The published score."""
    margin: Annotated[float, Field(gt=0, le=100)] | None = None
    """The published margin of error, which is the number after the ±."""
    metric: str | None = None
    """The metric of the score. Default: train.select_by."""
    set: str | None = None
    """The name of the test set that the score was measured on. Default: the first."""
    where: dict[str, Any] = {}
    """Show the score only beside the configurations that have these values. Default: beside all."""


class Reporting(Settings):
    references: Annotated[list[Reference], Field(max_length=100)] | None = None
    """Published scores to show beside the job's own."""
    gpu_hour_price: PositiveFloat | None = None
    """The price of one GPU hour. With it, the estimate and the report give the job's cost."""
    currency: Annotated[str, Field(min_length=1, max_length=10)] = "EUR"
    """The currency of report.gpu_hour_price."""
