"""Writes to the store what a planned job's workers will read, and the records of the job and its trials."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import islice

from panurge.planning.data_filtering import configure_targets
from panurge.planning.input_staging import upload_input
from panurge.planning.planner import PlannedTrial
from panurge.planning.stored_vocabulary import store_vocabulary
from panurge.results.leases import Driver, acquire_lease
from panurge.results.records import read_record, read_trial, write_trial
from panurge.results.resampling_units import UtteranceClusters, assign_clusters
from panurge.results.schemas import ConfigurationRecord, JobRecord, TrialRecord
from panurge.results.store_keys import get_job_key, get_probe_key, get_trial_key
from panurge.runner.job_name import collect_training_splits, make_signature, reject_name_conflict
from panurge.runner.preflight import JobPlan
from panurge.storage.base import Store
from panurge.storage.hashing import compute_value_digest
from panurge.training.trial_spec import MemoryProbeSpec, TrialSpec
from panurge_models.inference.bundle import HASHES_FILE
from panurge_models.records import Lineage


def register_trials(plan: JobPlan, driver_id: str) -> list[TrialSpec]:
    """Store the inputs, vocabulary and record of each trial that has work left, and return their specs."""
    trials = [trial for trial in plan.trials.values() if trial.has_work]
    files_by_digest = {digest: files for trial in trials for digest, files in trial.inputs.items()}
    for digest, files in files_by_digest.items():
        upload_input(plan.store, digest, files)
    for trial in trials:
        store_vocabulary(plan.store, trial, driver_id)
        is_new = plan.store.create(get_trial_key(trial.record.id), trial.record.to_bytes())
        if not is_new:
            update_trial_record(plan.store, trial.record.id, driver_id, trial.make_pending_record)
    distinct_machines = {(machine.core_count, len(machine.gpus)): machine for machine in plan.machines}
    window_bytes = max(plan.compute_window_bytes(machine) for machine in distinct_machines.values())
    return [_build_trial_spec(plan, trial, window_bytes) for trial in trials]


def update_trial_record(
    store: Store, trial_id: str, driver_id: str, change: Callable[[TrialRecord], TrialRecord]
) -> None:
    """Apply `change` to a trial's record, unless another live driver holds its lease."""
    record = read_trial(store, trial_id)
    if record is None or change(record) == record:
        return
    with acquire_lease(store, trial_id, driver_id) as lease:
        # Read it again, since it may have changed before the lease was acquired.
        if lease and (record := read_trial(store, trial_id)):
            write_trial(store, change(record))


def group_into_waves(plan: JobPlan, trial_specs: list[TrialSpec]) -> Iterator[list[TrialSpec]]:
    """Yield the groups of trials to launch together: one stage at a time, in sizes that leave no GPU idle."""
    for depth in sorted({plan.trials[spec.trial_id].stage.depth for spec in trial_specs}):
        stage_specs = [spec for spec in trial_specs if plan.trials[spec.trial_id].stage.depth == depth]
        remaining_specs = iter(stage_specs)
        for wave_size in plan.placement.split_into_groups(len(stage_specs)):
            yield list(islice(remaining_specs, wave_size))


def record_job(plan: JobPlan, is_out_of_budget: bool = False) -> JobRecord:
    """Write the job's record and its search record for the current round, and return the former."""
    job = plan.loaded.job
    scheduler = plan.scheduler
    chains = [candidate.make_records() for candidate in scheduler.candidates]
    _store_lineages(plan)
    # Preflight read this record too, but another driver may have written it since.
    previous_job = read_record(plan.store, get_job_key(job.name), JobRecord)
    if not plan.replace:
        reject_name_conflict(plan.store, previous_job, scheduler.candidates)
    scheduler.write_record()
    record = JobRecord(
        name=job.name,
        updated=datetime.now(UTC).isoformat(timespec="seconds"),
        metric=job.train.select_by,
        segmentation=job.data.segmentation,
        about_corpus=plan.dataset.about,
        precision=scheduler.planner.precision,
        micro_batch_seconds=plan.micro_batch_seconds,
        configurations=[chain[-1] for chain in chains],
        stages=_list_intermediate_stages(chains),
        earlier=_list_dropped_configurations(previous_job, set(plan.trials)) if previous_job else [],
        is_searching=scheduler.has_rounds_left,
        is_out_of_budget=is_out_of_budget,
        notes=scheduler.notes,
        clusters=_assign_resampling_clusters(plan),
        corpora={path: make_signature(split) for path, split in collect_training_splits(scheduler.candidates).items()},
    )
    plan.store.write(get_job_key(job.name), record.to_bytes())
    return record


def _build_trial_spec(plan: JobPlan, trial: PlannedTrial, window_bytes: int) -> TrialSpec:
    stage = trial.stage
    job = plan.loaded.job
    memory_probe = None
    if job.cluster.micro_batch_seconds == "auto":
        memory_probe = MemoryProbeSpec(
            get_probe_key(job.name, _hash_memory_settings(plan, trial)), plan.worker_gibibytes
        )
    return TrialSpec(
        trial_id=trial.record.id,
        seed=trial.record.seed + (stage.depth << 32),
        storage_uri=plan.store.uri,
        model=configure_targets(stage.configuration.job.model, stage.training_set.has_neutral_targets),
        encoder=stage.model_source.encoder,
        recipe=stage.recipe,
        splits={name: [part.fingerprint for part in split.parts] for name, split in stage.dataset.splits.items()},
        train_rows=stage.training_set.rows,
        protocols={name: protocol.decode for name, protocol in trial.pending_protocols.items()},
        cluster=job.cluster,
        micro_batch_seconds=plan.get_max_pass_seconds(stage),
        update_seconds=stage.update_seconds,
        epoch_count=stage.epochs,
        memory_probe=memory_probe,
        parts=stage.model_source.pins,
        start_kind=stage.start_kind,
        scored_rows=stage.dataset.scored_rows,
        languages=stage.dataset.languages,
        window_bytes=window_bytes,
        pause_at_update=trial.pause_update,
    )


def _hash_memory_settings(plan: JobPlan, trial: PlannedTrial) -> str:
    """Hash what determines the memory use of a micro-batch, so that similar trials share one memory probe.

    The hardware is left out, so that a trial resumed on another cluster keeps its micro-batch size.
    """
    stage = trial.stage
    settings = stage.recipe.model_dump(include={"precision", "tune_encoder_layers", "freeze_convolutions"})
    settings |= {
        # Defaults are left out, so that adding a model key does not change the hash.
        "model": trial.record.settings.model_dump(mode="json", exclude_defaults=True),
        "layers": trial.record.encoder.layers,
        "releases": stage.recipe.unfreezes_encoder,
        "longest": int(stage.samples.max()),
        "batch": stage.recipe.effective_batch,
        "max_seconds": plan.get_max_pass_seconds(stage),
        "kernels": plan.loaded.job.cluster.kernels,
    }
    return compute_value_digest(settings)


def _list_intermediate_stages(chains: list[list[ConfigurationRecord]]) -> list[ConfigurationRecord]:
    """Return the stages before the last of each chain. One that several chains share is listed once."""
    stages: dict[tuple[str, ...], ConfigurationRecord] = {}
    for chain in chains:
        for stage in chain[:-1]:
            stages.setdefault((*stage.trials, stage.protocol), stage)
    return list(stages.values())


def _list_dropped_configurations(previous_job: JobRecord, current_ids: set[str]) -> list[ConfigurationRecord]:
    """Return the configurations of `previous_job`, reduced to the trials that are not among `current_ids`."""
    listed_ids = set(current_ids)
    configurations = []
    for configuration in previous_job.all_configurations:
        if dropped_ids := [trial_id for trial_id in configuration.trials if trial_id not in listed_ids]:
            configurations.append(configuration.model_copy(update={"trials": dropped_ids}))
            listed_ids.update(dropped_ids)
    return configurations


def _store_lineages(plan: JobPlan) -> None:
    """Store the hashes of what each trial trains on, and add them to a stored trial whose record lacks them."""
    trials = [trial for trial in plan.trials.values() if trial.record.has_weights]
    paths_by_digest = {digest: path for trial in trials for digest, path in trial.stage.lineage_files.items()}
    for digest, path in paths_by_digest.items():
        upload_input(plan.store, digest, {HASHES_FILE: path})
    outdated_trials = [
        trial
        for trial in trials
        if not trial.record.lineage.is_complete and trial.record.lineage != trial.stage.lineage
    ]
    if not outdated_trials:
        return
    with Driver(plan.store, plan.loaded.job.name, trials=[], inputs=[]).run_heartbeat() as driver:
        for trial in outdated_trials:
            update_trial_record(plan.store, trial.record.id, driver.id, partial(_set_lineage, trial.stage.lineage))


def _set_lineage(lineage: Lineage, record: TrialRecord) -> TrialRecord:
    return record.model_copy(update={"lineage": lineage})


def _assign_resampling_clusters(plan: JobPlan) -> dict[str, UtteranceClusters]:
    """Return the speaker or recording clusters of each scored set, by its fingerprint."""
    datasets = {id(candidate.stage.dataset): candidate.stage.dataset for candidate in plan.scheduler.candidates}
    clusters = {}
    for dataset in datasets.values():
        for name, scored_set in dataset.scored_sets.items():
            rows = dataset.scored_rows.get(name)
            utterances = scored_set.utterances if rows is None else [scored_set.utterances[row] for row in rows]
            clusters[dataset.splits[name].compute_subset_fingerprint(rows)] = assign_clusters(
                [utterance.speaker for utterance in utterances],
                [(utterance.audio, utterance.part) for utterance in utterances],
            )
    return clusters
