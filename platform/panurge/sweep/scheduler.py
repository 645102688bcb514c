"""Schedules a sweep in rounds: which configurations train, with how many seeds, and up to which update.

Configurations are ranked by their mean dev score over seeds, which is read from the store. A search that is run again
therefore passes straight through the rounds that it has finished. A plain grid is a single round.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from panurge.artifacts.selection import format_deleted_weights_error
from panurge.config.error_locations import annotate_error_location
from panurge.config.loading import LoadedJob
from panurge.config.sweep_size import compute_max_configurations
from panurge.planning.planner import Candidate, PlannedTrial, Planner
from panurge.results.history import read_curves
from panurge.results.metrics import get_metric_sign, make_ranking_key
from panurge.results.records import read_record, read_scores
from panurge.results.schemas import SearchRecord, SetAside, TrialRecord, sum_worker_hours
from panurge.results.store_keys import get_searches_prefix
from panurge.storage.hashing import compute_value_digest
from panurge.sweep.sampler import ConfigurationSampler
from panurge.sweep.successive_halving import TrialSchedule, compute_halving_rungs, compute_search_cost
from panurge_models.errors import InputError


class _Result(NamedTuple):
    """The result of a trial, or the mean over a configuration's trials. A better result compares greater."""

    healthy_fraction: float
    """The fraction of seeds that have not collapsed."""
    scores: tuple[float, ...]
    """Dev scores, signed so that higher is better, with `train.select_by` first."""


_FAILED_RESULT = _Result(-math.inf, ())


class SweepScheduler:
    """Steps through a sweep's rounds. `trials` holds the current round, and `advance_round` moves to the next."""

    def __init__(self, loaded: LoadedJob, planner: Planner, listed: Sequence[Candidate]) -> None:
        """Advance to the first round that has work. `listed` has a candidate for each of `loaded.configurations`."""
        self.planner = planner
        self.store = planner.store
        self.sweep = loaded.job.sweep
        self.stage_count = len(listed[0].chain)
        distinct_candidates: dict[tuple[str, str], Candidate] = {}
        for candidate in listed:
            distinct_candidates.setdefault(candidate.identity, candidate)
        self.listed_candidates = list(distinct_candidates.values())

        self.record_key = f"{get_searches_prefix(loaded.job.name)}/{compute_value_digest(self.sweep.space)}.json"
        self.record = read_record(self.store, self.record_key, SearchRecord) or SearchRecord()
        self._sampler = ConfigurationSampler(loaded, planner, self.record)
        self.configuration_count = len(self.listed_candidates)
        """The number of configurations that the search is to have."""
        if self.sweep.is_sampled:
            self.configuration_count = compute_max_configurations(self.sweep, loaded.file.axes, self.stage_count)
        with annotate_error_location(self.listed_candidates[0].stage.configuration):
            self._validate_sweep_keys()

        self.candidates: list[Candidate] = []
        self.trials: dict[str, PlannedTrial] = {}
        self.round_description = ""
        self.is_finished = False
        self._notes: list[str] = []
        self._failed_trial_ids: set[str] = set()
        self._rounds = self._iterate_rounds()
        self.advance_round()

    @property
    def has_rounds(self) -> bool:
        """Whether later trials depend on the results of earlier ones."""
        return self.sweep.has_finalists or self.sweep.is_sampled_in_batches

    @property
    def has_rounds_left(self) -> bool:
        return self.has_rounds and not self.is_finished

    @property
    def max_trial_count(self) -> int:
        """The number of trials, including those of the remaining rounds."""
        if self.has_rounds_left:
            return self.sweep.count_trials(self.configuration_count) * self.stage_count
        return len(self.trials)

    @property
    def max_parallel_trials(self) -> int:
        """The most trials in one round, finished or not. Stages run in sequence, and the last has the most trials."""
        if not self.sweep.is_sampled:
            return len({record.id for candidate in self.listed_candidates for record in candidate.chain[-1][1]})
        if self.sweep.is_sampled_in_batches and not self.sweep.halving:
            return self.sweep.count_trials(min(self.sweep.parallel, self.configuration_count))
        return self.sweep.count_trials(self.configuration_count)

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes)
        if rejection := self._sampler.first_rejection:
            notes.append(f"Sampled points that cannot be trained were skipped. The first: {rejection}")
        return notes

    @property
    def records(self) -> dict[str, TrialRecord]:
        """The records of all the job's trials, in this run and in earlier ones."""
        return self.planner.previous_trials | {trial_id: trial.record for trial_id, trial in self.trials.items()}

    @property
    def spent_hours(self) -> float:
        return sum_worker_hours(self.records.values())

    def advance_round(self) -> None:
        """Move to the next round that has work. A trial that the last round left unfinished is not retried."""
        try:
            next(self._rounds)
        except StopIteration:
            self.is_finished = True

    def write_record(self) -> None:
        """Store the sampled points and the results at each rung, if the search has any."""
        if self.sweep.is_sampled or self.sweep.halving:
            self.store.write(self.record_key, self.record.to_bytes())

    def compute_rungs(self, candidates: Sequence[Candidate]) -> list[float]:
        """Return the rungs of successive halving in seconds of audio, or none without `sweep.halving`."""
        if not self.sweep.halving:
            return []
        schedules = [_get_schedule(candidate) for candidate in candidates]
        return compute_halving_rungs(schedules, self.configuration_count, self.sweep.halving, self.sweep.finalists)

    def compute_cost_in_trials(self, configuration_count: int) -> float:
        """Return the cost of a search of that size, in full runs of one seed through all stages."""
        total_seconds = max(_get_schedule(candidate).total_seconds for candidate in self.candidates)
        rung_fractions = [rung / total_seconds for rung in self.compute_rungs(self.candidates)]
        return compute_search_cost(self.sweep, configuration_count, rung_fractions)

    def _validate_sweep_keys(self) -> None:
        """Run the checks that need the resolved recipes or the store."""
        sweep = self.sweep
        # Configurations that differ only in their decoding share their trials.
        model_count = (
            self.configuration_count
            if sweep.is_sampled
            else len({candidate.trial_ids for candidate in self.listed_candidates})
        )
        if sweep.halving and model_count <= sweep.finalists:
            message = f"sweep.halving has no effect: {model_count} configurations train, and all are finalists."
            raise InputError(message, key="sweep.halving")
        if sweep.halving and not self.compute_rungs(self.listed_candidates):
            raise InputError(
                "sweep.halving has no effect: training ends by the first evaluation after the warm-ups and the "
                "encoder's unfreezing. Shorten those, or evaluate more often.",
                key="sweep.halving",
            )
        sampled_count = len(self.record.draws)
        is_sized_by_max_trials = sweep.is_sampled and sweep.max_trials and not sweep.configurations
        if is_sized_by_max_trials and sampled_count > self.configuration_count:
            required_trial_count = sweep.count_trials(sampled_count) * self.stage_count
            raise InputError(
                f"sweep.max_trials allows {self.configuration_count} of the {sampled_count} configurations that were "
                f"already sampled. Raise it to {required_trial_count}.",
                key="sweep.max_trials",
            )

    @property
    def _active_candidates(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if not candidate.set_aside]

    def _iterate_rounds(self) -> Iterator[None]:
        """Run the search, and yield whenever `trials` has work that must be done before it can continue."""
        if self.sweep.is_sampled:
            yield from self._sample_all_candidates()
        else:
            self._add_candidates(self.listed_candidates)
        self.configuration_count = len(self.candidates)
        for rung in self.compute_rungs(self.candidates):
            yield from self._train_until(rung)
            self._eliminate_candidates(rung)
        yield from self._train_until(None)
        if self.sweep.search_seeds:
            self._eliminate_candidates(None)
            for candidate in self._active_candidates:
                candidate.seed_count = len(self.sweep.seeds)
            yield from self._train_until(None)

    def _add_candidates(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            candidate.seed_count = self.sweep.initial_seed_count
        self.candidates += candidates

    def _sample_all_candidates(self) -> Iterator[None]:
        """Sample until the search is full. When sampling in batches, train each batch before the next."""
        sweep = self.sweep
        self._add_candidates(self._sampler.restore_candidates(self.configuration_count))
        while missing_count := self.configuration_count - len(self.candidates):
            batch_size = min(missing_count, sweep.parallel) if sweep.is_sampled_in_batches else missing_count
            objectives: dict[Candidate, float] = {}
            if self.candidates and sweep.is_sampled_in_batches:
                # With halving, every candidate is scored at the first rung, so that Optuna sees comparable values.
                rung = next(iter(self.compute_rungs(self.candidates)), None)
                yield from self._train_until(rung)
                objectives = self._compute_objectives(rung)
                if not objectives:
                    return
                batch_size = self._limit_to_budget(batch_size)
                if not batch_size:
                    return
            sampled = self._sampler.sample_candidates(batch_size, objectives if sweep.search == "optuna" else {})
            self._add_candidates(sampled)
            if len(sampled) < batch_size:
                self._notes.append(f"sweep.space has only {len(self.candidates)} distinct configurations.")
                return

    def _compute_objectives(self, rung: float | None) -> dict[Candidate, float]:
        """Return the score of each candidate that has not failed. One with a collapsed seed ranks below all others."""
        results = {}
        for candidate in self.candidates:
            if result := self._compute_mean_result(candidate, rung):
                results[candidate] = result
        healthy_scores = {
            candidate: result.scores[0] for candidate, result in results.items() if result.healthy_fraction == 1
        }
        collapsed_score = min(healthy_scores.values(), default=0) - 1
        return {candidate: healthy_scores.get(candidate, collapsed_score) for candidate in results}

    def _limit_to_budget(self, requested_count: int) -> int:
        """Return how many more configurations `sweep.max_gpu_hours` allows, at the speed of the trials so far."""
        budget_hours = self.sweep.max_gpu_hours
        # A trial whose weights were deleted still has its hours, but no longer its updates.
        timed_trials = {trial_id: trial for trial_id, trial in self.trials.items() if trial.record.updates}
        completed_trials = sum(
            _get_completed_fraction(timed_trials[trial_id])
            for candidate in self.candidates
            for trial_id in candidate.trial_ids
            if trial_id in timed_trials
        )
        if not budget_hours or not completed_trials:
            return requested_count

        search_hours = sum_worker_hours(trial.record for trial in timed_trials.values())
        hours_per_trial = search_hours / completed_trials
        available_hours = budget_hours - self.spent_hours + search_hours
        sampled_count = len(self.candidates)
        # Once a budget has ended the sampling, a rerun with the same budget must not sample more.
        if self.record.closed_by_hours != budget_hours:
            for count in range(requested_count, 0, -1):
                if hours_per_trial * self.compute_cost_in_trials(sampled_count + count) <= available_hours:
                    return count
        self.record.closed_by_hours = budget_hours
        self._notes.append(f"sweep.max_gpu_hours allowed {sampled_count} of {self.configuration_count} configurations.")
        return 0

    def _train_until(self, rung: float | None) -> Iterator[None]:
        """Yield once if an active trial has yet to reach `rung`. None stands for the end of training."""
        self._plan_trials(rung)
        pending_trials = [trial for trial in self.trials.values() if trial.has_work]
        if not pending_trials:
            return
        for trial in pending_trials:
            self._check_weights_exist(trial)
        self.round_description = self._describe_round(rung)
        yield
        self._plan_trials(rung)
        for trial_id, trial in self.trials.items():
            if trial.has_work:
                self._failed_trial_ids.add(trial_id)
                trial.is_suspended = True

    def _check_weights_exist(self, trial: PlannedTrial) -> None:
        previous_stage = self.trials.get(trial.record.follows or "")
        for required in (trial, previous_stage):
            if required and not required.record.has_weights:
                raise InputError(format_deleted_weights_error(required.record.id))

    def _describe_round(self, rung: float | None) -> str:
        configuration_count = len(self._active_candidates)
        seed_count = max(candidate.seed_count for candidate in self.candidates)
        configurations = "1 configuration" if configuration_count == 1 else f"{configuration_count} configurations"
        seeds = "1 seed" if seed_count == 1 else f"{seed_count} seeds"
        end = f"up to {rung / 3600:.3g} h of audio" if rung else "to the end"
        return f"{configurations} with {seeds}, {end}"

    def _plan_trials(self, rung: float | None) -> None:
        """Read the trials' state from the store, and park those that need not train to reach `rung`."""
        self.trials = self.planner.plan_trials(self.candidates)
        active_ids = {
            record.id
            for candidate in self._active_candidates
            for _, records in candidate.chain
            for record in records[: candidate.seed_count]
        }
        for trial_id, trial in self.trials.items():
            is_eliminated = trial_id not in active_ids and not trial.record.is_trained
            trial.is_suspended = is_eliminated or trial_id in self._failed_trial_ids
        if not rung:
            return
        for candidate in self._active_candidates:
            for trial_id in candidate.trial_ids:
                trial = self.trials[trial_id]
                trial.pause_update = _get_schedule(candidate).compute_pause_update(rung)
                if trial.pause_update and not trial.record.is_trained and self._find_rung_result(trial, rung):
                    trial.is_suspended = True

    def _find_rung_result(self, trial: PlannedTrial, rung: float) -> _Result | None:
        """Return the result of `trial` at `rung`, or None if it has not reached it.

        The result is kept in the search record, since the trial's curves may be deleted with its weights.
        """
        record = trial.record
        schedule = TrialSchedule(trial.stage.recipe, trial.stage.update_seconds)
        key = f"{record.id}@{schedule.compute_rung_update(rung):.10g}"
        if key not in self.record.seen and (record.is_trained or record.status == "stopped"):
            history = read_curves(self.store, record.id)
            pause_update = schedule.compute_pause_update(rung) or math.inf
            if history and (record.is_trained or history.update >= pause_update):
                is_healthy = record.status != "collapsed"
                self.record.seen[key] = [float(is_healthy), *schedule.interpolate_best_scores(history, rung)]
        if not trial.is_stored or key not in self.record.seen:
            return None
        healthy_fraction, *scores = self.record.seen[key]
        return _Result(healthy_fraction, tuple(scores))

    def _find_final_result(self, trial: PlannedTrial, candidate: Candidate) -> _Result | None:
        """Return the result of `trial` with the decoding settings of `candidate`, or None if it failed."""
        stored = read_scores(self.store, trial.record.id, candidate.protocol.name)
        scores = make_ranking_key(stored.splits["dev"].scores, candidate.stage.recipe.select_by) if stored else ()
        if not scores and trial.record.status != "collapsed":
            return None
        return _Result(float(trial.record.status == "finished"), scores)

    def _compute_mean_result(self, candidate: Candidate, rung: float | None) -> _Result | None:
        """Return the mean over the seeds of `candidate`, or None if any of them failed."""
        trials = [self.trials[trial_id] for trial_id in candidate.trial_ids]
        seed_results = [
            self._find_rung_result(trial, rung) if rung else self._find_final_result(trial, candidate)
            for trial in trials
        ]
        results = [result for result in seed_results if result is not None]
        if len(results) < len(trials):
            return None
        healthy_fraction = float(np.mean([result.healthy_fraction for result in results]))
        # A seed that collapsed before its first evaluation has no scores.
        scores = [result.scores for result in results if result.scores] or [(-math.inf,)]
        return _Result(healthy_fraction, tuple(np.mean(scores, axis=0).tolist()))

    def _eliminate_candidates(self, rung: float | None) -> None:
        """Set aside the candidates that do not advance past `rung` or, with None, that are not finalists."""
        results = {candidate: self._compute_mean_result(candidate, rung) for candidate in self._active_candidates}
        # Configurations that differ only in their decoding have the same result at a rung, and advance together.
        groups = {candidate: candidate.trial_ids if rung else candidate.identity for candidate in results}
        best_first = sorted(results, key=lambda candidate: results[candidate] or _FAILED_RESULT, reverse=True)
        ranked_groups = list(dict.fromkeys(groups[candidate] for candidate in best_first))
        survivor_count = self.sweep.finalists
        if rung and self.sweep.halving:
            survivor_count = max(survivor_count, math.ceil(len(ranked_groups) / self.sweep.halving))

        for candidate, result in results.items():
            if result is None:
                candidate.set_aside = SetAside(reason="failed")
            elif groups[candidate] in ranked_groups[:survivor_count] and result.healthy_fraction > 0:
                continue
            elif not rung:
                candidate.set_aside = SetAside(reason="outranked")
            # A fully trained candidate stays: it costs nothing more, and its final score says more than a rung's.
            elif not all(self.trials[trial_id].record.is_trained for trial_id in candidate.trial_ids):
                candidate.set_aside = _describe_halving(candidate, result, rung)


def _get_schedule(candidate: Candidate) -> TrialSchedule:
    return TrialSchedule(candidate.stage.recipe, candidate.stage.update_seconds)


def _get_completed_fraction(trial: PlannedTrial) -> float:
    return 1 if trial.record.is_trained else trial.record.updates / trial.stage.recipe.max_updates


def _describe_halving(candidate: Candidate, result: _Result, rung: float) -> SetAside:
    schedule = _get_schedule(candidate)
    signed_score = result.scores[0]
    score = signed_score * get_metric_sign(schedule.recipe.select_by) if math.isfinite(signed_score) else None
    update = schedule.compute_pause_update(rung)
    return SetAside(reason="halved", update=update, audio_hours=rung / 3600, greedy_dev=score)
