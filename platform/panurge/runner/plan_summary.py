"""The summary of a job's plan that `check` and `run` print before training starts."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from panurge.config.configuration import format_settings
from panurge.data.registry import format_layout
from panurge.data.shards.audio_loading import find_trimmed_rows
from panurge.data.types import Problem, Utterance
from panurge.planning.datasets import Dataset
from panurge.planning.planner import PlannedTrial
from panurge.planning.trial_id import UNPARSED_ROW_REASON, Stage
from panurge.reports.formatting import format_columns, strip_control_characters
from panurge.runner.preflight import JobPlan
from panurge.storage.filesystem import get_basename
from panurge.sweep.scheduler import SweepScheduler
from panurge_models.audio.io import MIN_SAMPLES, SAMPLE_RATE

_MAX_EXAMPLES = 5
_TRIAL_HEADER = ["trial", "seed", "state", "updates", "epochs", "encoder unfrozen", "precision", "configuration"]


def format_plan_summary(plan: JobPlan) -> str:
    """Describe the corpus, the cluster and the search, followed by a table of the trials."""
    lines = [_format_corpus(plan), *collect_plan_notes(plan), f"Store: {plan.store.uri}", _format_cluster(plan)]
    if plan.machines[0].node_id:
        lines.append(f"Nodes: {', '.join(machine.host for machine in plan.machines)}")
    if search_line := _format_search(plan.scheduler):
        lines.append(search_line)
    lines.append(format_columns(_TRIAL_HEADER, [_build_trial_row(trial) for trial in plan.trials.values()]))
    return "\n".join(lines)


def build_plan_json(plan: JobPlan) -> dict[str, Any]:
    """Return the fields of `check --json`."""
    trials = [
        {
            "id": trial.record.id,
            "seed": trial.record.seed,
            "state": trial.state,
            "follows": trial.record.follows,
            "settings": _add_stage_name(trial.stage, trial.stage.configuration.swept_values),
            "epochs": trial.stage.epochs,
            "recipe": trial.stage.recipe.model_dump(mode="json"),
        }
        for trial in plan.trials.values()
    ]
    return {
        "job": plan.loaded.job.model_dump(mode="json"),
        "trials": plan.scheduler.max_trial_count,
        "plan": trials,
        "notes": collect_plan_notes(plan),
    }


def collect_plan_notes(plan: JobPlan) -> list[str]:
    """Return a line for each kind of data that is skipped or altered, and the notes of the planner and the search."""
    lines = []
    for corpus in plan.dataset.corpora:
        if corpus.unread_lists:
            lines.append(f"Not read: {_format_examples([str(unread) for unread in corpus.unread_lists])}")
    for stage in {id(trial.stage.training_set): trial.stage for trial in plan.trials.values()}.values():
        lines += _iterate_exclusion_notes(stage)
    lines += _iterate_audio_notes(plan.dataset)
    return list(dict.fromkeys(lines + plan.scheduler.planner.notes + plan.scheduler.notes))


def _format_corpus(plan: JobPlan) -> str:
    dataset = plan.dataset
    split_sizes = []
    for name, split in dataset.splits.items():
        sample_counts = split.samples[dataset.scored_rows.get(name, slice(None))]
        hours = sample_counts.sum() / SAMPLE_RATE / 3600
        split_sizes.append(f"{name} {len(sample_counts)} ({hours:.2f} h)")
    layouts = " + ".join(format_layout(corpus.layout) for corpus in dataset.corpora)
    segmentation = plan.loaded.job.data.segmentation
    return (
        f"Corpus: {layouts}, {segmentation} segmentation. Utterances: {', '.join(split_sizes)}. {dataset.about}".strip()
    )


def _format_cluster(plan: JobPlan) -> str:
    settings = plan.loaded.job.cluster
    placement = plan.placement
    if not placement.use_gpu:
        worker = f"{placement.cores_per_worker}-core worker"
    elif settings.gpu_fraction < 1:
        worker = f"{settings.gpu_fraction:g} of a GPU"
    else:
        worker = "GPU"
    if placement.core_fraction < 1:
        worker += " (sharing the cores)"
    if settings.micro_batch_seconds == "auto":
        micro_batches = "micro-batches as large as memory allows"
    else:
        micro_batches = f"micro-batches of {plan.micro_batch_seconds:g} s"
    trials = "1 trial" if placement.concurrent_trials == 1 else f"{placement.concurrent_trials} trials"
    worker_count = placement.get_worker_count(plan.scheduler.max_parallel_trials)
    return (
        f"Cluster: {trials} at a time, each on {worker_count} x {worker}, ZeRO-{settings.zero_stage}, {micro_batches}"
    )


def _format_search(scheduler: SweepScheduler) -> str | None:
    """Return None for a plain grid."""
    sweep = scheduler.sweep
    finalist_count = min(scheduler.configuration_count, sweep.finalists)
    details = []
    if rungs := scheduler.compute_rungs(scheduler.candidates):
        hours = " and ".join(f"{rung / 3600:.3g}" for rung in rungs)
        details.append(f"the best 1 in {sweep.halving} (at least {finalist_count}) continue after {hours} h of audio")
    if sweep.search_seeds:
        details.append(
            f"{sweep.search_seeds} of {len(sweep.seeds)} seeds for each, and all for the best {finalist_count}"
        )
    if sweep.max_gpu_hours:
        details.append(f"{scheduler.spent_hours:.3g} of {sweep.max_gpu_hours:g} GPU hours spent")
    if not sweep.is_sampled and not details:
        return None
    methods = {"grid": "", "random": ", sampled at random", "optuna": f", sampled by Optuna {sweep.parallel} at a time"}
    return "; ".join([f"Search: {scheduler.configuration_count} configurations{methods[sweep.search]}", *details])


def _build_trial_row(trial: PlannedTrial) -> list[object]:
    stage = trial.stage
    start_update = trial.resume_update or trial.continuation_update
    settings = _add_stage_name(stage, stage.configuration.display_values or stage.configuration.swept_values)
    # Configurations that differ only in their decoding share a trial.
    training_settings = {key: value for key, value in settings.items() if not key.startswith("decode")}
    return [
        trial.record.id,
        trial.record.seed,
        f"{trial.state} at {start_update}" if start_update else trial.state,
        stage.recipe.max_updates,
        f"{stage.epochs:.1f}",
        _format_unfreezing(stage),
        stage.recipe.precision,
        format_settings(training_settings),
    ]


def _add_stage_name(stage: Stage, settings: dict[str, Any]) -> dict[str, Any]:
    name = stage.configuration.stage
    return {"stage": name, **settings} if name else dict(settings)


def _format_unfreezing(stage: Stage) -> str:
    recipe = stage.recipe
    if not recipe.unfreezes_encoder:
        return "never"
    start = f"after update {recipe.freeze_encoder_updates}"
    return start if recipe.tune_encoder_layers == "all" else f"top {recipe.tune_encoder_layers} layers {start}"


def _iterate_exclusion_notes(stage: Stage) -> Iterator[str]:
    for reason, rows in stage.training_set.excluded_rows.items():
        yield f"Left out of training, {len(rows)} {reason}: {_format_utterances(stage.dataset.utterances, rows)}"
    if problems := [problem for corpus in stage.dataset.corpora for problem in corpus.get_problems("train")]:
        yield f"Left out of training, {len(problems)} {UNPARSED_ROW_REASON}: {_format_problems(problems)}"


def _iterate_audio_notes(dataset: Dataset) -> Iterator[str]:
    for name, split in dataset.splits.items():
        utterances = dataset.utterances if name == "train" else dataset.scored_sets[name].utterances
        if rows := find_trimmed_rows(utterances, split.samples):
            examples = _format_utterances(utterances, rows)
            yield f"Trimmed to the end of their recording, {len(rows)} in {name}: {examples}"
    for name, scored_set in dataset.scored_sets.items():
        if short_rows := np.flatnonzero(dataset.splits[name].samples < MIN_SAMPLES).tolist():
            examples = _format_utterances(scored_set.utterances, short_rows)
            yield f"Padded with silence, {len(short_rows)} in {name} too short to encode: {examples}"
        if problems := [problem for problem in dataset.scored_problems[name] if problem.kind != "empty"]:
            yield f"Scored despite a problem, {len(problems)} in {name}: {_format_problems(problems)}"


def _format_utterances(utterances: list[Utterance], rows: list[int]) -> str:
    shown = [utterances[row] for row in rows[: _MAX_EXAMPLES + 1]]
    return _format_examples([f"{utterance.id} ({get_basename(utterance.location)})" for utterance in shown])


def _format_problems(problems: list[Problem]) -> str:
    shown = problems[: _MAX_EXAMPLES + 1]
    return _format_examples([f"{get_basename(problem.location)} ({problem.message.rstrip('.')})" for problem in shown])


def _format_examples(examples: Sequence[str]) -> str:
    """Join the first few of `examples`, with an ellipsis if there are more."""
    text = strip_control_characters(", ".join(examples[:_MAX_EXAMPLES]))
    return f"{text}, ..." if len(examples) > _MAX_EXAMPLES else text
