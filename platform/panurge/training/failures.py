"""Classifies the errors that end an attempt at a trial, to decide whether a retry can succeed."""

import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto

import torch.distributed as dist

from panurge.results.leases import LeaseLostError
from panurge.storage.base import StoreError, StoreUnavailableError
from panurge.storage.cache_eviction import CacheCapacityError, make_capacity_error
from panurge.training.heartbeat import StopRequestedError
from panurge_models.errors import InputError

# These patterns match third-party errors, which have no type or code that identifies them.
# The wording of CUDA, cuBLAS, PyTorch's CPU allocator and Ray's memory monitor:
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|can't allocate memory|running low on memory", re.IGNORECASE)
# torch raises most failures of NCCL and Gloo as a plain RuntimeError.
_COLLECTIVE_ERROR = re.compile(r"nccl|gloo", re.IGNORECASE)
_NETWORK_ERROR = re.compile(
    r"connect|socket|broken pipe|(read|write|send|recv) error|timed out|timeout|remote|network|abort"
    r"|system ?error|internal ?error|async error|unhandled ?cuda",
    re.IGNORECASE,
)
# These would recur in every attempt, although their text may match `_NETWORK_ERROR`.
_CONFIGURATION_ERROR = re.compile(
    r"invalid ?(usage|argument)|no socket interface|unable to find (address|interface)|/dev/shm", re.IGNORECASE
)
_DROPPED_CONNECTION = re.compile(r"connection (reset|closed)", re.IGNORECASE)
_FAULTY_GPU = re.compile(r"CUDA error: (uncorrectable|unspecified launch|unknown|.*busy or unavailable)")
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")

_MAX_ERROR_CHARACTERS = 1000


class FailureKind(Enum):
    """Why an attempt ended. Among several workers' errors, the one with the lowest value caused the others."""

    STOPPED = auto()
    LEASE_LOST = auto()
    OUT_OF_MEMORY = auto()
    PERMANENT = auto()
    WORKER_LOST = auto()
    TRANSIENT = auto()


class WorkerLostError(Exception):
    """A worker's process or host has died."""


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    cause: str
    """One line for the trial's record. Empty if the attempt never started, which does not count as a restart."""
    details: str
    """The tracebacks."""
    node_id: str | None = None
    """The node where it occurred, if another node might succeed."""


@dataclass(frozen=True)
class _ErrorOrigin:
    host: str
    traceback: str


def annotate_worker_error(error: BaseException, node_id: str, host: str) -> None:
    """Attach the node and the traceback to `error`, because pickling drops a traceback and Ray truncates it."""
    origin = _ErrorOrigin(host, "".join(traceback.format_exception(error)))
    vars(error).update(node_id=node_id, origin=origin)


def format_error(error: BaseException) -> str:
    """Return the type and the message of `error`, on one line."""
    return f"{type(error).__name__}: {_format_message(error)}"


def is_out_of_memory(error: BaseException) -> bool:
    return type(error).__name__.endswith("MemoryError") or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def translate_disk_full_errors() -> Iterator[None]:
    """Replace any library's disk-full error with one that says how to free or move the node's cache."""
    try:
        yield
    except InputError, StoreError:
        raise
    except Exception as error:  # not OSError: safetensors raises its own type
        match = _DISK_FULL.search(str(error))
        # NCCL reports a full /dev/shm with the same text.
        if match and not _is_collective_error(error):
            raise make_capacity_error(match[0]) from error
        raise


def classify_failure(errors: Sequence[BaseException], details: str) -> Failure:
    """Classify an attempt by the root cause among its workers' `errors`. Their tracebacks precede `details`."""
    root_cause = min(errors, key=lambda error: _classify_error(error).value)
    kind = _classify_error(root_cause)
    origins = filter(None, map(_find_origin, errors))
    tracebacks = "".join(f"On {origin.host}:\n{origin.traceback}\n" for origin in origins)
    is_resource_failure = kind in (FailureKind.OUT_OF_MEMORY, FailureKind.WORKER_LOST)
    is_node_specific = is_resource_failure or isinstance(root_cause, CacheCapacityError)
    node_id = getattr(root_cause, "node_id", None) if is_node_specific else None
    return Failure(kind, _format_cause(root_cause), tracebacks + details, node_id)


def _classify_error(error: BaseException) -> FailureKind:
    if isinstance(error, StopRequestedError):
        return FailureKind.STOPPED
    if isinstance(error, LeaseLostError):
        return FailureKind.LEASE_LOST
    if isinstance(error, StoreUnavailableError):
        return FailureKind.TRANSIENT
    if isinstance(error, InputError | StoreError):
        return FailureKind.PERMANENT
    if is_out_of_memory(error):
        return FailureKind.OUT_OF_MEMORY
    if isinstance(error, WorkerLostError) or _FAULTY_GPU.search(str(error)):
        return FailureKind.WORKER_LOST
    return FailureKind.TRANSIENT if _is_network_error(error) else FailureKind.PERMANENT


def _is_collective_error(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_COLLECTIVE_ERROR.search(str(error)))


def _is_network_error(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | dist.DistNetworkError | dist.DistStoreError):
        return True
    message = str(error)
    if _is_collective_error(error):
        return bool(_NETWORK_ERROR.search(message)) and not _CONFIGURATION_ERROR.search(message)
    return bool(_DROPPED_CONNECTION.search(message))


def _find_origin(error: BaseException) -> _ErrorOrigin | None:
    origin = getattr(error, "origin", None)
    return origin if isinstance(origin, _ErrorOrigin) else None


def _format_message(error: BaseException) -> str:
    return " ".join(str(error).split())[:_MAX_ERROR_CHARACTERS]


def _format_cause(error: BaseException) -> str:
    if isinstance(error, InputError | StoreError | WorkerLostError):
        return _format_message(error)
    origin = _find_origin(error)
    location = f" on {origin.host}" if origin else ""
    if _is_collective_error(error):
        return f"collective communication failed{location}: {format_error(error)}"
    if origin:
        return f"a worker failed{location}: {format_error(error)}"
    return format_error(error)
