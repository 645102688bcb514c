"""Checks that a job can run and plans its trials, before any worker starts. It stores only the corpus' shards."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from panurge.cluster.placement import (
    Placement,
    get_max_micro_batch_seconds,
    get_worker_memory_gibibytes,
    oversubscribe_cores,
    plan_placement,
    select_precision,
    select_usable_machines,
)
from panurge.config.configuration import Configuration
from panurge.config.error_locations import annotate_error_location
from panurge.config.loading import LoadedJob
from panurge.config.schema.job import Cluster as ClusterSettings
from panurge.data.registry import check_column_mappings
from panurge.data.shards.streaming import is_streamed
from panurge.planning.data_preparation import Preparer
from panurge.planning.datasets import Dataset, DatasetBuilder
from panurge.planning.input_directories import InputDirectories
from panurge.planning.planner import PlannedTrial, Planner
from panurge.planning.trial_id import Stage
from panurge.results.records import read_record
from panurge.results.schemas import JobRecord
from panurge.results.store_keys import get_job_key
from panurge.runner.job_name import reject_name_conflict
from panurge.storage.base import Store
from panurge.storage.cache_eviction import check_window_capacity
from panurge.sweep.scheduler import SweepScheduler
from panurge.training.dataloading.batch_sampler import BatchSampler, MicroBatching
from panurge.training.devices import Machine
from panurge_models.errors import InputError
from panurge_models.pretrained.references import TEXT_MODEL_ROLE
from panurge_models.text_models.tuning import check_tunable
from panurge_models.writing.settings import WritingSettings

if TYPE_CHECKING:  # the training benchmarks plan their jobs without Ray installed
    from panurge.cluster.connection import Cluster

# The fraction of a GPU's memory that text models may take in scoring. The encoder and the beam search need the rest.
_MAX_TEXT_MODEL_MEMORY_FRACTION = 0.8
_FP32_BYTES = 4


@dataclass
class JobPlan:
    """A job that has passed preflight, with its data, its resources and its trials."""

    loaded: LoadedJob
    store: Store
    dataset: Dataset
    """The dataset of the last stage."""
    machines: list[Machine]
    """The machines that the job may use."""
    placement: Placement
    micro_batch_seconds: float
    """With `auto`, the largest size that a worker will try."""
    scheduler: SweepScheduler
    unfinished_trials: list[PlannedTrial]
    """The trials of `loaded.configurations` with work left. Their requirements cover those of any sampled trial."""
    replace: bool = False
    """Whether the job may take over the name of one that has another corpus."""

    @property
    def trials(self) -> dict[str, PlannedTrial]:
        """The trials of the current round by id, each after the one that it starts from."""
        return self.scheduler.trials

    @property
    def worker_gibibytes(self) -> float:
        return get_worker_memory_gibibytes(self.machines, self.placement)

    @property
    def trials_in_use(self) -> list[str]:
        """The ids of the current round's trials and of those that they start from, which `gc` must keep."""
        source_ids = {
            source_id
            for trial in self.trials.values()
            for source_id in (trial.record.continues, trial.stage.model_source.trial_id)
            if source_id
        }
        return [*self.trials, *source_ids]

    @property
    def inputs_in_use(self) -> list[str]:
        """The digests of the stored inputs that the current round reads, which `gc` must keep."""
        digests: set[str | None] = set()
        for trial in self.trials.values():
            digests.update(trial.inputs, trial.stage.lineage_files, trial.stage.dataset.fingerprints)
        return sorted(digest for digest in digests if digest)

    def get_max_pass_seconds(self, stage: Stage) -> float:
        """Return the job's micro-batch size or, with `auto`, the largest that `stage` could use."""
        if self.loaded.job.cluster.micro_batch_seconds != "auto":
            return self.micro_batch_seconds
        # Few updates hold more than twice the mean.
        return min(self.micro_batch_seconds, math.ceil(2 * stage.update_seconds))

    def compute_window_bytes(self, machine: Machine | None) -> int:
        """Return the cache space that streaming the corpus takes on `machine`. None is a machine with one trial."""
        if not is_streamed(self.store):
            return 0
        slot_count = self.placement.count_slots({"CPU": machine.core_count, "GPU": len(machine.gpus)}) if machine else 1
        max_local_trials = math.ceil(slot_count / self.placement.settings.min_workers)
        trial_count = min(self.placement.concurrent_trials, max_local_trials)
        stages = _list_distinct_stages(self.unfinished_trials, key=id)
        return max((_compute_streaming_bytes(stage, trial_count) for stage in stages), default=0)

    def compute_cache_bytes(self, machine: Machine | None) -> int:
        """Return the streaming window plus the models that stay in the cache beside it, or 0 without streaming."""
        window_bytes = self.compute_window_bytes(machine)
        if not window_bytes:
            return 0
        paths = {path for trial in self.unfinished_trials for files in trial.inputs.values() for path in files.values()}
        return window_bytes + sum(path.stat().st_size for path in paths)


def run_preflight(
    loaded: LoadedJob, cluster: Cluster, store: Store, input_directories: InputDirectories, replace: bool = False
) -> JobPlan:
    """Validate `loaded` against its data, its models and `cluster`, and return its plan. Quick checks come first."""
    settings = loaded.job.cluster
    first_configuration = loaded.configurations[0]
    with annotate_error_location(first_configuration, "cluster.workers"):
        machines = select_usable_machines(cluster.machines, settings)
        plan_placement(machines, settings, 1)
    datasets = DatasetBuilder(Preparer(store, cluster.find_nodes), input_directories)
    _check_corpus_texts(datasets, first_configuration)

    previous_job = read_record(store, get_job_key(loaded.job.name), JobRecord)
    auto_precision = previous_job.precision if previous_job else select_precision(machines)
    planner = Planner(store, datasets, previous_job, auto_precision)
    for configuration in loaded.configurations:  # resolve every model before reading the audio, which takes longer
        planner.get_model_source(configuration)
    candidates = [planner.make_candidate(configuration) for configuration in loaded.configurations]
    if not replace:
        with annotate_error_location(first_configuration):
            reject_name_conflict(store, previous_job, candidates)

    listed_trials = list(planner.plan_trials(candidates).values())
    unfinished_trials = [trial for trial in listed_trials if trial.has_work]
    machines = _select_machines_for_precision(machines, settings, unfinished_trials)
    _check_models(unfinished_trials)

    scheduler = SweepScheduler(loaded, planner, candidates)
    trial_count = scheduler.max_parallel_trials
    max_model_bytes = max(trial.stage.pretrained_bytes for trial in listed_trials)
    placement = oversubscribe_cores(
        plan_placement(machines, settings, trial_count), machines, trial_count, max_model_bytes
    )
    micro_batch_seconds = settings.micro_batch_seconds
    if micro_batch_seconds == "auto":
        micro_batch_seconds = get_max_micro_batch_seconds(placement)
    dataset = datasets.prepare(first_configuration, first_configuration)
    plan = JobPlan(
        loaded, store, dataset, machines, placement, micro_batch_seconds, scheduler, unfinished_trials, replace
    )

    if placement.use_gpu:
        for trial in unfinished_trials:
            _check_scoring_memory(trial, plan.worker_gibibytes)
    if cluster.is_embedded:
        check_window_capacity(plan.compute_cache_bytes(machines[0]))
    return plan


def _list_distinct_stages(trials: Iterable[PlannedTrial], key: Callable[[Stage], Hashable]) -> list[Stage]:
    """Return one stage of `trials` for each value of `key`."""
    return list({key(trial.stage): trial.stage for trial in trials}.values())


def _check_corpus_texts(datasets: DatasetBuilder, configuration: Configuration) -> None:
    """Read every stage's utterance lists, so that their errors are reported before any download."""
    for stage in configuration.chain:
        with annotate_error_location(stage):
            datasets.load_training_sets(stage.job.data)
            datasets.load_scored_sets(stage.job.data, include_tests=stage is configuration)
    with annotate_error_location(configuration):
        check_column_mappings(*datasets.corpora.values(), key_prefix="data.columns.")


def _select_machines_for_precision(
    machines: list[Machine], settings: ClusterSettings, trials: list[PlannedTrial]
) -> list[Machine]:
    """Return the machines that support the precision of any of `trials`, or raise if a precision has too few."""
    selected: list[Machine] = []
    for stage in _list_distinct_stages(trials, key=lambda stage: stage.recipe.precision):
        with annotate_error_location(stage.configuration, "train.precision"):
            supporting = select_usable_machines(machines, settings, stage.recipe.precision)
            plan_placement(supporting, settings, 1)
        selected += supporting
    return [machine for machine in machines if machine in selected] or machines


def _check_models(trials: list[PlannedTrial]) -> None:
    """Check that each pretrained model loads, and that LoRA can be applied where a trial asks for it."""
    for stage in _list_distinct_stages(trials, key=lambda stage: id(stage.model_source)):
        with annotate_error_location(stage.configuration, "model.init_from", "model.encoder"):
            stage.model_source.check_usable()

    checked_lora_settings = set()
    for trial in trials:
        model = trial.stage.configuration.job.model
        text_model = trial.stage.model_source.parts.get(TEXT_MODEL_ROLE)
        if not text_model or not isinstance(model, WritingSettings) or model.tuning != "lora":
            continue
        lora_settings = (text_model.directory, model.lora.dropout > 0)
        if lora_settings not in checked_lora_settings:
            with annotate_error_location(trial.stage.configuration, "model.lora.dropout", "model.tuning"):
                check_tunable(text_model.directory, model)
            checked_lora_settings.add(lora_settings)


def _check_scoring_memory(trial: PlannedTrial, available_gibibytes: float) -> None:
    """Raise if the text models of `trial` do not fit on one worker in fp32.

    Training may shard a text model or hold it in half precision. Scoring does neither, and would fail only at the end.
    """
    stage = trial.stage
    rescoring_parameters = max(
        (protocol.llm_parameter_count for protocol in trial.pending_protocols.values()), default=0
    )
    required_gibibytes = _FP32_BYTES * (stage.model_source.text_parameter_count + rescoring_parameters) / 2**30
    if required_gibibytes <= _MAX_TEXT_MODEL_MEMORY_FRACTION * available_gibibytes:
        return
    key = "decode.lm" if rescoring_parameters else stage.configuration.job.model.parts[TEXT_MODEL_ROLE].key
    subject = "the LLM of decode.lm" if rescoring_parameters else key
    with annotate_error_location(stage.configuration):
        raise InputError(
            f"{subject} takes {required_gibibytes:.1f} GiB in fp32, in which it is scored, and a worker may have only "
            f"{available_gibibytes:.1f} GiB. Choose a smaller model, or larger GPUs with cluster.gpu.",
            key=key,
        )


def _compute_streaming_bytes(stage: Stage, trial_count: int) -> int:
    """Return the peak cache use of `trial_count` trials of `stage` on one node.

    In training, each trial has its own shuffle window, and dev stays cached. In scoring, one whole test set is cached.
    """
    splits = list(stage.dataset.splits.values())
    train, dev, *test_splits = splits
    rows = stage.training_set.rows
    sampler = BatchSampler(train.samples, train.shards, rows, stage.recipe, 0, MicroBatching(math.inf))
    # A repeated corpus has several parts with one fingerprint, and is cached once.
    train_bytes = sum({part.fingerprint: int(part.shard_bytes.sum()) for part in train.parts}.values())
    index_bytes = sum({part.fingerprint: part.index.nbytes for split in splits for part in split.parts}.values())
    training_peak = (
        min(train_bytes, trial_count * sampler.estimate_window_bytes(train.shard_bytes)) + dev.shard_bytes.sum()
    )
    scoring_peak = max((split.shard_bytes.sum() for split in test_splits), default=0)
    return int(index_bytes + max(training_peak, scoring_peak))
