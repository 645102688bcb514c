"""Submits a job to a cluster: its inputs are stored from this machine, and a driver on the head node runs it."""

import shlex
import time
from datetime import datetime

from pydantic import BaseModel

from panurge.cluster.jobs_api import JobsApi, Submission
from panurge.config.error_locations import open_writable_store
from panurge.config.label_loading import LoadedLabelJob
from panurge.config.loading import LoadedJob
from panurge.config.version import format_version_mismatch, get_source_version
from panurge.data.shards.input_cache import fetch_input
from panurge.planning.data_preparation import Preparer
from panurge.planning.input_directories import InputDirectories, StagedInput
from panurge.planning.input_staging import (
    filter_existing_paths,
    find_input_directories,
    stage_inputs,
    upload_input_bytes,
)
from panurge.results.leases import Driver, get_driver_key, read_driver
from panurge.results.store_keys import get_input_prefix
from panurge.storage import open_store
from panurge.storage.base import OUTAGE_TIMEOUT_SECONDS, Store
from panurge.storage.manifest import has_manifest
from panurge_models.errors import InputError
from panurge_models.records import Record

CHECK_NAME_SUFFIX = " (check)"
_REQUEST_FILE = "order.json"
_DRIVER_START_TIMEOUT_SECONDS = 600
_POLL_SECONDS = 0.5


class SubmissionRequest(BaseModel):
    """What the head node's driver is to do. It travels through the store."""

    job: LoadedJob | LoadedLabelJob
    """The resolved job, including the files that it extends, its search space and its overrides."""
    staged_inputs: dict[str, StagedInput]
    """The inputs that were copied to the store, by their path on the submitting machine."""
    driver_id: str
    until: datetime | None
    check_only: bool
    estimate: bool
    replace: bool


class SubmissionOutcome(Record):
    """How a submitted labelling job ended. A training job's outcome follows from its job and trial records."""

    reached_deadline: bool


def get_outcome_key(driver_id: str) -> str:
    return f"submissions/{driver_id}.json"


def submit_job(
    loaded: LoadedJob | LoadedLabelJob,
    api: JobsApi,
    until: datetime | None,
    check_only: bool = False,
    estimate: bool = False,
    replace: bool = False,
) -> str:
    """Store `loaded` with its local inputs, start its driver through `api`, and return the submission id.

    With `only_checks`, the driver runs preflight and, with `estimates`, the cost estimate, but trains nothing.
    """
    name = loaded.job.name
    store = open_store(open_writable_store(loaded).uri, OUTAGE_TIMEOUT_SECONDS)
    # A live driver record keeps `gc` from deleting the inputs while they are being stored.
    with Driver(store, name).run_heartbeat() as local_driver:
        head_driver = Driver(store, name)
        request = SubmissionRequest(
            job=loaded,
            staged_inputs=_stage_local_inputs(loaded, store),
            driver_id=head_driver.id,
            until=until,
            check_only=check_only,
            estimate=estimate,
            replace=replace,
        )
        # Unset keys must stay unset: a job may set only one of two equivalent keys.
        digest = upload_input_bytes(store, _REQUEST_FILE, request.model_dump_json(exclude_unset=True).encode())
        inputs = [digest, *InputDirectories(store, request.staged_inputs).input_digests]
        head_driver.write_heartbeat(lapses_after_seconds=_DRIVER_START_TIMEOUT_SECONDS, trials=[], inputs=inputs)

        submission_id = f"{name}-check-{local_driver.id[:8]}" if check_only else f"{name}-{local_driver.id[:8]}"
        display_name = name + CHECK_NAME_SUFFIX if check_only else name
        command = shlex.join(["exec", "python", "-m", "panurge", "drive", get_source_version(), store.uri, digest])
        api.submit(submission_id, display_name, command, _make_metadata(request, store))
        if not store.uri.startswith("s3://"):
            _wait_for_head_driver(api, submission_id, head_driver)
    return submission_id


def _stage_local_inputs(loaded: LoadedJob | LoadedLabelJob, store: Store) -> dict[str, StagedInput]:
    if isinstance(loaded, LoadedLabelJob):  # the cluster reads a labelling job's inputs in place
        return {}
    return stage_inputs(loaded, Preparer(store), filter_existing_paths(find_input_directories(loaded)))


def _make_metadata(request: SubmissionRequest, store: Store) -> dict[str, str]:
    metadata = {"storage": store.uri, "driver": request.driver_id}
    if isinstance(request.job, LoadedLabelJob):
        metadata["labels"] = "true"
    if request.until:
        metadata["until"] = request.until.isoformat()
    return metadata


def _wait_for_head_driver(api: JobsApi, submission_id: str, head_driver: Driver) -> None:
    """Wait until the head node changes the record of `head_driver`, which shows that it can reach the store.

    A directory store may exist on this machine only, and the user should learn that before switching it off.
    """
    while read_driver(head_driver.store, head_driver.id) == head_driver.record:
        submission = api.list_submissions(submission_id)[0]
        if not submission.is_active:
            head_driver.store.delete(get_driver_key(head_driver.id))
            raise InputError(read_last_log_line(api, submission))
        time.sleep(_POLL_SECONDS)


def read_last_log_line(api: JobsApi, submission: Submission) -> str:
    return api.read_logs(submission).strip().rpartition("\n")[2]


def receive_request(submitter_version: str, storage: str, digest: str) -> SubmissionRequest:
    """Read the request that `submit` stored under `digest`. This runs on the head node."""
    if submitter_version != get_source_version():
        raise InputError(format_version_mismatch("The head", get_source_version(), submitter_version))
    store = open_store(storage)
    if not has_manifest(store, get_input_prefix(digest)):
        raise InputError(
            f"The head does not see the store {storage}. Use an s3:// storage, and one AWS_ENDPOINT_URL on all hosts."
        )
    request = SubmissionRequest.model_validate_json((fetch_input(store, digest) / _REQUEST_FILE).read_bytes())
    if isinstance(request.job, LoadedLabelJob):
        # Labelling writes no heartbeat, so deleting the record is what ends the submitter's wait.
        store.delete(get_driver_key(request.driver_id))
    return request


def record_deadline_reached(request: SubmissionRequest) -> None:
    """Record that a labelling job stopped at `request.until`, so that `status` does not report it as done."""
    store = open_store(request.job.job.storage, OUTAGE_TIMEOUT_SECONDS)
    store.write(get_outcome_key(request.driver_id), SubmissionOutcome(reached_deadline=True).to_bytes())
