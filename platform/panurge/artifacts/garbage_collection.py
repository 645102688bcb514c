"""Plans and executes the deletions of `panurge rm` and `panurge gc`."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from panurge.results import store_keys
from panurge.results.leases import (
    DRIVERS_PREFIX,
    Driver,
    DriverRecord,
    acquire_lease,
    get_driver_key,
    read_live_drivers,
)
from panurge.results.ranking import make_report
from panurge.results.records import list_checkpoints, read_intact_jobs, read_intact_trials, read_job, write_trial
from panurge.results.schemas import JobRecord, TrialRecord
from panurge.results.store_keys import OPTIMIZER_FILE, get_checkpoint_prefix, get_input_prefix, get_trial_prefix
from panurge.storage.base import Store, StoredObject
from panurge.storage.manifest import MANIFEST_FILE, delete_manifest_file, delete_prefix, list_keys_for_deletion
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# A directory store may also hold a user's files, so only prefixes of the form that Panurge generates are deleted.
_MANAGED_PREFIX_PATTERN = re.compile(r"trials/t[0-9a-f]{12}(?=/)|inputs/[0-9a-f]{16}(?=/)")
_MAX_DRIVER_RECORD_AGE_SECONDS = 86_400
# A driver writes its heartbeat, then reads and hashes its corpora, and only then lists its inputs in the store.
_DRIVER_CHECK_INTERVAL_SECONDS = 0.2


class _PrefixInUseError(Exception):
    """A job started to use a prefix while it was being deleted."""


@dataclass(frozen=True)
class DeletionItem:
    """Something that can be deleted.

    Attributes:
        description: What it is, for the user.
        prefix: The trial, input or job that it belongs to, such as "trials/ID".
        size_bytes: None if the size is not known.
        delete: Deletes it.
    """

    description: str
    prefix: str
    size_bytes: int | None
    delete: Callable[[], None] = field(compare=False)


@dataclass
class DeletionPlan:
    items: list[DeletionItem] = field(default_factory=list)
    retention_reasons: dict[str, str] = field(default_factory=dict)
    """Why a requested trial or job is kept, by its id or name."""


def list_objects_by_prefix(store: Store) -> dict[str, list[StoredObject]]:
    """Return the objects of each trial and each input, by its prefix."""
    objects_by_prefix = defaultdict(list)
    for stored in store.list_objects("trials") + store.list_objects("inputs"):
        if match := _MANAGED_PREFIX_PATTERN.match(stored.key):
            objects_by_prefix[match[0]].append(stored)
    return objects_by_prefix


def sum_size_bytes(objects: Iterable[StoredObject]) -> int:
    return sum(stored.size_bytes for stored in objects)


class StoreInventory:
    """A snapshot of the drivers, jobs, trials and objects of `store`, from which deletions are planned."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.drivers = list(read_live_drivers(store).values())
        self.jobs, self.damaged_jobs = read_intact_jobs(store)
        self.objects_by_prefix = list_objects_by_prefix(store)
        trial_ids = [
            prefix.removeprefix("trials/") for prefix in self.objects_by_prefix if prefix.startswith("trials/")
        ]
        self.trials, self.damaged_trials = read_intact_trials(store, trial_ids)
        self.reports = {name: make_report(store, job) for name, job in self.jobs.items()}

    def list_errors(self) -> list[str]:
        """Return a message for each record that cannot be parsed."""
        report_errors = [error for report in self.reports.values() for error in report.damaged_records]
        return list(dict.fromkeys([*self.damaged_jobs.values(), *self.damaged_trials.values(), *report_errors]))

    def plan_loser_removal(self, job_names: Collection[str]) -> DeletionPlan:
        """Plan to delete the weights of every trial but the best, for those of `job_names` that are fully ranked.

        The trials of a job's earlier runs are kept, since they were not part of its ranking.
        """
        ranked_names = [name for name in job_names if self.reports[name].best_trial and self.reports[name].is_complete]
        best_ids = {report.best_trial for report in self.reports.values()}
        ranked_ids = dict.fromkeys(trial_id for name in ranked_names for trial_id in self.jobs[name].last_run_trial_ids)
        plan = self.plan_trial_removal([trial_id for trial_id in ranked_ids if trial_id not in best_ids], ranked_names)
        plan.retention_reasons |= {name: "its ranking is incomplete" for name in job_names if name not in ranked_names}
        return plan

    def plan_trial_removal(
        self, trial_ids: Collection[str], job_names: Collection[str], with_scores: bool = False
    ) -> DeletionPlan:
        """Plan to delete the weights of `trial_ids` or, `with_scores`, all their objects.

        A trial is kept if anything other than the jobs `job_names` needs it.
        """
        plan = DeletionPlan(retention_reasons=self._find_retention_reasons(trial_ids, job_names, with_scores))
        for trial_id in trial_ids:
            is_stored = trial_id in self.trials or trial_id in self.damaged_trials
            if trial_id in plan.retention_reasons or not is_stored:
                continue
            prefix = get_trial_prefix(trial_id)
            if with_scores:
                size_bytes = sum_size_bytes(self.objects_by_prefix[prefix])
                delete = partial(_delete_trial, self.store, trial_id)
                plan.items.append(DeletionItem("all, with its scores", prefix, size_bytes, delete))
            elif objects := self._list_trial_objects(trial_id, store_keys.get_checkpoints_prefix(trial_id)):
                delete = partial(_delete_weights, self.store, trial_id)
                plan.items.append(DeletionItem("weights", prefix, sum_size_bytes(objects), delete))
        return plan

    def plan_garbage_collection(self, include_losers: bool) -> DeletionPlan:
        """Plan to delete surplus checkpoints, unused inputs, abandoned uploads and, if asked, the losers' weights."""
        plan = self.plan_loser_removal(self.jobs) if include_losers else DeletionPlan()
        loser_prefixes = {item.prefix for item in plan.items}
        kept_trials = [
            trial
            for trial in self.trials.values()
            if trial.has_weights and get_trial_prefix(trial.id) not in loser_prefixes
        ]
        # A trial that another will continue keeps its optimizer state.
        continued_ids = {trial.continues for trial in kept_trials if not trial.is_trained}
        for damaged_id in self.damaged_trials:
            continued_ids |= self._find_possible_predecessors(damaged_id)
        for trial in kept_trials:
            if not _is_in_use(self.drivers, get_trial_prefix(trial.id)) and trial.id not in continued_ids:
                plan.items += self._find_surplus_checkpoints(trial)
        plan.items += self._find_unused_inputs(kept_trials)
        plan.items += self._find_abandoned_uploads()
        return plan

    def _list_trial_objects(self, trial_id: str, prefix: str) -> list[StoredObject]:
        objects = self.objects_by_prefix[get_trial_prefix(trial_id)]
        return [stored for stored in objects if stored.key.startswith(f"{prefix}/")]

    def _find_possible_predecessors(self, damaged_id: str) -> set[str]:
        """Return the trials that the trial `damaged_id` may follow or continue, which its record no longer says."""
        return {
            trial_id
            for job in self.jobs.values()
            if damaged_id in job.all_trial_ids
            for configuration in job.stages + job.earlier
            for trial_id in configuration.trials
            if trial_id != damaged_id
        }

    def _resolve_init_from(self, init_from: str) -> list[str]:
        """Return the ids of the trials that `init_from`, a job's name or a trial's id, may refer to."""
        report = self.reports.get(init_from)
        if report is None:
            return [init_from]
        if report.damaged_records:  # its best trial is not known
            return self.jobs[init_from].last_run_trial_ids
        return [report.best_trial] if report.best_trial else []

    def _find_retention_reasons(
        self, trial_ids: Collection[str], job_names: Collection[str], with_scores: bool
    ) -> dict[str, str]:
        """Return why each of `trial_ids` must be kept, for those that must. A later reason replaces an earlier one."""
        reasons = {
            trial_id: "a job is running with it"
            for trial_id in trial_ids
            if _is_in_use(self.drivers, get_trial_prefix(trial_id))
        }
        for job in self.jobs.values():
            if job.name not in job_names:
                reasons |= dict.fromkeys(job.all_trial_ids, f"the job {job.name} has it too")
        for job in self.jobs.values():
            if job.name not in job_names or not set(job.all_trial_ids) <= set(trial_ids):
                for init_from in _list_init_from_values(job):
                    reasons |= dict.fromkeys(self._resolve_init_from(init_from), f"the job {job.name} starts from it")

        for name in self.damaged_jobs.keys() - set(job_names):
            reasons |= dict.fromkeys(trial_ids, f"the record of the job {name} is damaged, and it may need this trial")
        for damaged_id in self.damaged_trials:
            if damaged_id in trial_ids and not with_scores:
                reasons[damaged_id] = "its record is damaged, so only --scores removes it"
            if damaged_id not in trial_ids or damaged_id in reasons:
                predecessor_ids = self._find_possible_predecessors(damaged_id)
                reasons |= dict.fromkeys(predecessor_ids, f"the damaged {damaged_id} may start from it")

        # A trial that is kept also keeps the trials that it starts from, transitively.
        previous_count = -1
        while len(reasons) != previous_count:
            previous_count = len(reasons)
            for trial in self.trials.values():
                if trial.has_weights and (trial.id not in trial_ids or trial.id in reasons):
                    for predecessor_id in filter(None, (trial.follows, None if trial.is_trained else trial.continues)):
                        reasons.setdefault(predecessor_id, f"{trial.id} starts from it")
        return {trial_id: reasons[trial_id] for trial_id in trial_ids if trial_id in reasons}

    def _find_surplus_checkpoints(self, trial: TrialRecord) -> Iterator[DeletionItem]:
        """Yield incomplete checkpoints and, once `trial` is scored or followed, all but its model's weights."""
        trial_prefix = get_trial_prefix(trial.id)
        is_scored = any(stored.key.endswith("/scores.json") for stored in self.objects_by_prefix[trial_prefix])
        is_final = trial.is_trained and (is_scored or any(other.follows == trial.id for other in self.trials.values()))
        checkpoints_prefix = store_keys.get_checkpoints_prefix(trial.id)
        checkpoint_names = {
            stored.key.removeprefix(f"{checkpoints_prefix}/").partition("/")[0]
            for stored in self._list_trial_objects(trial.id, checkpoints_prefix)
        }
        for update in sorted({int(name) for name in checkpoint_names if name.isdigit()}):
            prefix = get_checkpoint_prefix(trial.id, update)
            objects = {
                stored.key.removeprefix(f"{prefix}/"): stored for stored in self._list_trial_objects(trial.id, prefix)
            }
            is_complete = MANIFEST_FILE in objects
            if not is_complete or (is_final and prefix != trial.model_prefix):
                description = f"checkpoint {update}" if is_complete else "abandoned upload"
                delete = partial(delete_prefix, self.store, prefix)
                yield DeletionItem(description, trial_prefix, sum_size_bytes(objects.values()), delete)
            elif is_final and OPTIMIZER_FILE in objects:
                delete = partial(delete_manifest_file, self.store, prefix, OPTIMIZER_FILE)
                yield DeletionItem("optimizer state", trial_prefix, objects[OPTIMIZER_FILE].size_bytes, delete)

    def _find_unused_inputs(self, kept_trials: list[TrialRecord]) -> Iterator[DeletionItem]:
        # `pull` needs a trial's language model, lineage, and any pretrained model that came from a local directory.
        needed_digests = {
            configuration.decode.lm
            for job in self.jobs.values()
            for configuration in job.all_configurations
            if configuration.decode
        }
        for trial in kept_trials:
            needed_digests |= {trial.encoder.revision, trial.starts_from, *trial.lineage.training_sets}
            needed_digests |= {part.revision for part in trial.parts.values()}
            if not trial.is_trained:
                needed_digests |= set(trial.inputs)
        needed_prefixes = {get_input_prefix(digest) for digest in needed_digests if digest}

        has_damaged_records = bool(self.damaged_jobs or self.damaged_trials)
        for prefix, objects in self.objects_by_prefix.items():
            if not prefix.startswith("inputs/") or prefix in needed_prefixes or _is_in_use(self.drivers, prefix):
                continue
            # A damaged record may need any input, and only a prepared split can always be rebuilt.
            is_prepared_split = any(stored.key.startswith(f"{prefix}/shards/") for stored in objects)
            if is_prepared_split or not has_damaged_records:
                delete = partial(_delete_prefix_while_unused, self.store, prefix)
                yield DeletionItem("unused input", prefix, sum_size_bytes(objects), delete)

    def _find_abandoned_uploads(self) -> Iterator[DeletionItem]:
        for upload in self.store.list_unfinished_uploads("trials") + self.store.list_unfinished_uploads("inputs"):
            match = _MANAGED_PREFIX_PATTERN.match(upload.key)
            if match and not _is_in_use(self.drivers, match[0]):
                yield DeletionItem("abandoned upload", match[0], None, partial(self.store.abort_upload, upload))


def plan_removal(
    inventory: StoreInventory, job_names: Sequence[str], trial_ids: Sequence[str], losers: bool, with_scores: bool
) -> DeletionPlan:
    """Plan `panurge rm` for the jobs `job_names`.

    Args:
        trial_ids: The trials to delete. If it is empty, all trials of those jobs.
        losers: Keep each job's best trial.
        with_scores: Delete scores and records too, not only weights.
    """
    job_names = list(dict.fromkeys(job_names))
    deletes_jobs = with_scores and not trial_ids
    # The trials of a damaged job are not known, so only its record can be deleted.
    jobs = [
        inventory.jobs.get(name) or read_job(inventory.store, name)
        for name in job_names
        if not (deletes_jobs and name in inventory.damaged_jobs)
    ]
    all_trial_ids = list(dict.fromkeys(trial_id for job in jobs for trial_id in job.all_trial_ids))
    if trial_ids and losers:
        raise InputError("Give --trial or --losers, not both.")
    for trial_id in trial_ids:
        if trial_id not in all_trial_ids:
            raise InputError(f"The job {job_names[0]} has no trial {trial_id}. `panurge ls {job_names[0]}` lists them.")
    if losers and with_scores:
        raise InputError("Without the losers' scores, the ranking of the job would be lost. Leave --scores out.")
    if losers:
        return inventory.plan_loser_removal(job_names)

    plan = inventory.plan_trial_removal(list(dict.fromkeys(trial_ids)) or all_trial_ids, job_names, with_scores)
    if not deletes_jobs:
        return plan
    other_jobs = [job for job in inventory.jobs.values() if job.name not in job_names]
    other_trial_ids = {trial_id for job in other_jobs for trial_id in job.all_trial_ids}
    needed_names = {init_from for job in other_jobs for init_from in _list_init_from_values(job)}
    needed_names |= {driver.job for driver in inventory.drivers}
    for job in jobs:
        kept_trial_ids = plan.retention_reasons.keys() & job.all_trial_ids
        if job.name in needed_names or kept_trial_ids - other_trial_ids:
            plan.retention_reasons[job.name] = "its record is needed to find the trials that are kept"
    for name in job_names:
        if name not in plan.retention_reasons:
            delete = partial(_delete_job, inventory.store, name)
            plan.items.append(DeletionItem("the job's record", f"jobs/{name}", None, delete))
    return plan


def execute_deletion_plan(store: Store, plan: DeletionPlan) -> list[DeletionItem]:
    """Delete the items of `plan` that no job has started to use since it was made, and return them."""
    with Driver(store, "", trials=[], inputs=[]).run_heartbeat() as driver:
        deleted_items = [item for item in plan.items if _delete_item(store, item, driver.id)]
    for stored in store.list_objects(DRIVERS_PREFIX):
        is_driver_record = re.fullmatch(get_driver_key("[0-9a-f]{32}"), stored.key)
        if is_driver_record and stored.age_seconds > _MAX_DRIVER_RECORD_AGE_SECONDS:
            store.delete(stored.key)
    return deleted_items


def _is_in_use(drivers: Iterable[DriverRecord], prefix: str) -> bool:
    """Return whether any of `drivers` uses the trial or input `prefix`. One that has not listed its own may use any."""
    category, name = prefix.split("/")
    for driver in drivers:
        used_names = driver.trials if category == "trials" else driver.inputs
        if used_names is None or name in used_names:
            return True
    return False


def _list_init_from_values(job: JobRecord) -> set[str]:
    values = (configuration.job["model"].get("init_from") for configuration in job.configurations)
    return set(filter(None, values))


def _delete_item(store: Store, item: DeletionItem, driver_id: str) -> bool:
    """Delete `item` and return True, unless a job is using it."""
    category, name = item.prefix.split("/")
    if category != "jobs" and _is_in_use(read_live_drivers(store).values(), item.prefix):
        return False
    try:
        if category != "trials":
            item.delete()
            return True
        with acquire_lease(store, name, driver_id) as lease:
            if not lease:
                return False
            item.delete()
        if store.read(store_keys.get_trial_key(name)) is None:  # only its leases and logs remain
            _delete_prefix_while_unused(store, item.prefix)
    except _PrefixInUseError:
        logger.debug("Stopped deleting %s", item.prefix, exc_info=True)
        return False
    return True


def _delete_prefix_while_unused(store: Store, prefix: str) -> None:
    """Delete the keys under `prefix`, and raise `_PrefixInUseError` as soon as a driver may use it.

    No lease protects `prefix`, and deleting a large split takes minutes. A job that starts meanwhile would otherwise
    write a manifest for files that are about to be deleted. It completes a partly deleted input.
    """
    last_check_time = time.monotonic()
    for key in list_keys_for_deletion(store, prefix):
        if time.monotonic() - last_check_time >= _DRIVER_CHECK_INTERVAL_SECONDS:
            if _is_in_use(read_live_drivers(store).values(), prefix):
                raise _PrefixInUseError(prefix)
            last_check_time = time.monotonic()
        store.delete(key)


def _delete_weights(store: Store, trial_id: str) -> None:
    # The record is updated first, so that no reader relies on a partly deleted checkpoint.
    records, _ = read_intact_trials(store, [trial_id])
    if record := records.get(trial_id):
        reset = {"status": "stopped", "updates": 0, "best_update": None, "continues": None, "interventions": []}
        write_trial(store, record.model_copy(update={"has_weights": False} if record.is_trained else reset))
    delete_prefix(store, store_keys.get_average_prefix(trial_id))
    for update in reversed(list_checkpoints(store, trial_id)):
        delete_prefix(store, get_checkpoint_prefix(trial_id, update))


def _delete_trial(store: Store, trial_id: str) -> None:
    _delete_weights(store, trial_id)
    delete_prefix(store, store_keys.get_vocabulary_prefix(trial_id))
    delete_prefix(store, f"{get_trial_prefix(trial_id)}/scores")
    store.delete(store_keys.get_trial_key(trial_id))


def _delete_job(store: Store, name: str) -> None:
    probes_prefix = store_keys.get_probe_key(name, "").rpartition("/")[0]
    delete_prefix(store, probes_prefix)
    delete_prefix(store, store_keys.get_searches_prefix(name))
    store.delete(store_keys.get_job_key(name))
