"""A client of Ray's Jobs API that addresses submissions by Panurge job name."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import urlsplit

from panurge_models.errors import InputError

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_CONNECT_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.5
_MAX_REASON_CHARACTERS = 200
_JOB_NAME_KEY = "panurge_job"
# By default Ray kills a job three seconds after asking it to stop, and a checkpoint takes longer.
_DRIVER_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "3600"}
_STATES_BY_RAY_STATUS = {
    "PENDING": "starting",
    "RUNNING": "running",
    "STOPPED": "stopped",
    "SUCCEEDED": "done",
    "FAILED": "failed",
}


@dataclass(frozen=True)
class Submission:
    """A job that was sent to the cluster. Its field names are those of `status --json`."""

    id: str
    name: str
    state: str
    submitted: datetime
    metadata: dict[str, str]
    exit_status: int | None

    @property
    def is_active(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def command_exit_status(self) -> int:
        """The exit status that `panurge run` would have had: 0, 130 if stopped, 2 for invalid input, else 1."""
        if self.state == "done":
            return 0
        if self.state == "stopped":
            return 130
        return 2 if self.exit_status == 2 else 1


class JobsApi:
    """Connects to the dashboard at `address`, else at PANURGE_ADDRESS, else at `DEFAULT_ADDRESS`."""

    def __init__(self, address: str | None) -> None:
        address = (address or os.environ.get("PANURGE_ADDRESS") or DEFAULT_ADDRESS).strip().rstrip("/")
        self.address = address if "://" in address else f"http://{address}"
        endpoint = _parse_endpoint(self.address)
        if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
            os.environ.setdefault("RAY_AUTH_MODE", "token")
        # Without this, Ray's client would prefer RAY_ADDRESS to its argument.
        os.environ["RAY_API_SERVER_ADDRESS"] = self.address
        from ray.job_submission import JobSubmissionClient

        logging.getLogger(JobSubmissionClient.__module__).setLevel(logging.ERROR)
        with self._translate_errors():
            socket.create_connection(endpoint, timeout=_CONNECT_TIMEOUT_SECONDS).close()
            self._client = JobSubmissionClient(self.address)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert authentication and connection errors to `InputError`."""
        from aiohttp import ClientError
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError as error:
            if os.environ.get("RAY_AUTH_MODE") != "token":
                raise InputError(f"The cluster at {self.address} requires a token. Set RAY_AUTH_TOKEN.") from error
            raise InputError(
                f"The cluster at {self.address} rejected the token. Set RAY_AUTH_TOKEN to the cluster's token. "
                "If the cluster has none, unset RAY_AUTH_TOKEN and RAY_AUTH_MODE."
            ) from error
        except BrokenPipeError:  # standard output was closed, which is not the cluster's fault
            raise
        except (OSError, RuntimeError, ClientError, KeyError) as error:
            reason = str(error).partition("\n")[0][:_MAX_REASON_CHARACTERS]
            raise InputError(
                f"No Ray cluster answers at {self.address} ({reason}). "
                "Check --address, its port (8265), and the tunnel or the VPN. `panurge ls` needs only the store."
            ) from error

    def submit(self, submission_id: str, name: str, command: str, metadata: dict[str, str]) -> None:
        """Run `command` on the cluster. Ray's dashboard shows every argument, so none may contain a credential."""
        with self._translate_errors():
            self._client.submit_job(
                entrypoint=command,
                submission_id=submission_id,
                metadata=metadata | {_JOB_NAME_KEY: name},
                runtime_env={"env_vars": _DRIVER_ENVIRONMENT},
            )

    def list_submissions(self, name: str | None = None) -> list[Submission]:
        """Return Panurge's submissions, oldest first. `name` filters them by job name or by submission id."""
        with self._translate_errors():
            jobs = self._client.list_jobs()
            submissions = [_parse_submission(job) for job in jobs if _JOB_NAME_KEY in (job.metadata or {})]
        matches = [submission for submission in submissions if name in (None, submission.name, submission.id)]
        if name and not matches:
            job_names = ", ".join(dict.fromkeys(submission.name for submission in submissions)) or "none"
            raise InputError(
                f"No job named {name} was submitted since this cluster started. Its jobs are: {job_names}."
            )
        return sorted(matches, key=lambda submission: submission.submitted)

    def read_logs(self, submission: Submission) -> str:
        with self._translate_errors():
            return self._client.get_job_logs(submission.id)

    def follow_logs(self, submission: Submission) -> Submission:
        """Print the log of `submission` until it ends, and return its final state."""

        async def print_logs() -> None:
            async for text in self._client.tail_job_logs(submission.id):
                print(text, end="", flush=True)

        with self._translate_errors():
            asyncio.run(print_logs())
        return self.wait_until_ended(submission)

    def wait_until_ended(self, submission: Submission) -> Submission:
        while True:
            current = self.list_submissions(submission.id)[0]
            if not current.is_active:
                return current
            time.sleep(_POLL_SECONDS)

    def stop(self, submission: Submission) -> None:
        with self._translate_errors():
            self._client.stop_job(submission.id)


def _parse_endpoint(address: str) -> tuple[str | None, int]:
    """Return the host and the port of a dashboard's URL."""
    # The message omits the address, which may contain a password.
    message = f"--address takes the URL of Ray's dashboard, such as {DEFAULT_ADDRESS}, with no password."
    try:
        url = urlsplit(address)
        port = url.port
    except ValueError as error:
        raise InputError(message) from error
    if url.scheme not in _DEFAULT_PORTS or url.username:
        raise InputError(message)
    return url.hostname, port or _DEFAULT_PORTS[url.scheme]


def _parse_submission(job: Any) -> Submission:
    return Submission(
        id=job.submission_id,
        name=job.metadata[_JOB_NAME_KEY],
        state=_STATES_BY_RAY_STATUS[job.status.value],
        submitted=datetime.fromtimestamp(job.start_time / 1000),
        metadata=job.metadata,
        exit_status=job.driver_exit_code,
    )
