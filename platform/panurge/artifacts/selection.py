"""Resolves a job name, a trial id or `--where` conditions to a stored trial."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from panurge.config.key_validation import check_key
from panurge.config.parsing import parse_override
from panurge.results.ranking import DAMAGED, Report, make_report
from panurge.results.records import list_job_names, read_job, read_trial, read_trials
from panurge.results.schemas import ConfigurationRecord, JobRecord, TrialRecord
from panurge.storage import open_store
from panurge.storage.base import Store
from panurge_models.errors import InputError
from panurge_models.inference.bundle import read_config
from panurge_models.writing.settings import WritingSettings


@dataclass(frozen=True)
class TrialSelection:
    trial: TrialRecord
    configuration: ConfigurationRecord
    report: Report | None = None
    """The ranking in which `trial` is the best. None if it was selected by id."""


def select_trial(store: Store, name: str, trial: str | None = None, where: Sequence[str] = ()) -> TrialSelection:
    """Select a trial that has a model, from the job `name`.

    Args:
        trial: The trial's id. By default, it is the best trial on dev of the best configuration.
        where: KEY=VALUE conditions that the configuration must satisfy.
    """
    job = read_job(store, name)
    if trial and where:
        raise InputError("Give --trial or --where, not both.")
    if trial:
        for configuration in job.all_configurations:
            if trial in configuration.trials:
                return TrialSelection(_read_trial_with_model(store, trial), configuration)
        raise InputError(f"The job {name} has no trial {trial}. `panurge ls {name}` lists them.")
    report = make_report(store, filter_configurations(job, where))
    if report.best_trial is None:
        raise InputError(f"No trial of {name} has finished successfully. `panurge report {name}` gives the reasons.")
    return TrialSelection(_read_trial_with_model(store, report.best_trial), report.configurations[0].record, report)


def select_ensemble_members(store: Store, selection: TrialSelection) -> list[TrialRecord]:
    """Return the finished trials of the selected configuration. Raise `InputError` unless they can form an ensemble."""
    settings = selection.trial.settings
    if not isinstance(settings, WritingSettings):
        raise InputError(f"{settings.kind} models cannot form an ensemble: they do not decode token by token.")
    configuration = selection.configuration
    trials = read_trials(store, configuration.trials).values()
    members = [_read_trial_with_model(store, trial.id) for trial in trials if trial.status == "finished"]
    if len(members) < 2:
        raise InputError(f"An ensemble needs two finished seeds, and {configuration.label} has {len(members)}.")
    return members


def filter_configurations(job: JobRecord, where: Sequence[str]) -> JobRecord:
    """Return `job` with only the configurations that satisfy each KEY=VALUE. A key may name a list of variants."""
    variant_keys = {key for configuration in job.configurations for key in configuration.named or ()}
    matches = job.configurations
    for condition in where:
        for entry in parse_override(condition):
            if entry.key not in variant_keys:
                check_key(entry.key, entry.value, f"{entry.key}={entry.value}")
            matches = [configuration for configuration in matches if configuration.has_setting(entry.key, entry.value)]
    if not matches:
        raise InputError(
            f"No configuration of {job.name} has {' and '.join(where)}. `panurge report {job.name}` lists them."
        )
    return job.model_copy(update={"configurations": matches})


def format_deleted_weights_error(trial_id: str) -> str:
    return (
        f"The weights of {trial_id} were freed, and only its scores are kept. "
        f"To train it again, first delete those: panurge rm NAME --trial {trial_id} --scores"
    )


def resolve_init_from(init_from: str, storage: str) -> Path | TrialRecord:
    """Return what `model.init_from` names: a pulled model's directory, a job's best trial, or a trial by its id."""
    if Path(init_from).is_absolute():
        return Path(init_from)
    store = open_store(storage)
    if init_from in list_job_names(store):
        selection = select_trial(store, init_from)
        for trial in selection.report.trials if selection.report else ():
            if trial.status == DAMAGED:
                raise InputError(f"The best trial of {init_from} is not known: {trial.error}", key="model.init_from")
        return selection.trial
    if re.fullmatch("t[0-9a-f]+", init_from) and read_trial(store, init_from):
        return _read_trial_with_model(store, init_from)
    raise InputError(
        f"{init_from} is neither a pulled model's directory, nor the name of a job or id of a trial in {store.uri}.",
        key="model.init_from",
    )


def read_initial_model_settings(init_from: str, storage: str) -> dict[str, Any]:
    """Return the recorded `model` section of what `model.init_from` names."""
    source = resolve_init_from(init_from, storage)
    return read_config(source).model if isinstance(source, Path) else source.model


def _read_trial_with_model(store: Store, trial_id: str) -> TrialRecord:
    record = read_trial(store, trial_id)
    if record is None or not record.is_trained or record.best_update is None:
        raise InputError(f"The trial {trial_id} has no finished model. Run its job again to finish it.")
    if not record.has_weights:
        raise InputError(format_deleted_weights_error(trial_id))
    return record
