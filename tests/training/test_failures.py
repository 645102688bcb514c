import pickle

import pytest
import torch.distributed as dist

from panurge.training.failures import (
    FailureKind,
    WorkerLostError,
    annotate_worker_error,
    classify_failure,
    translate_disk_full_errors,
)

NETWORK_ERRORS = [
    RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.8.0.1]:5000"),
    RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 10ms for recv"),
    RuntimeError("NCCL AllReduce failed: remote process exited or there was a network error"),
    dist.DistBackendError("NCCL communicator was aborted on rank 1."),
    dist.DistNetworkError("Failed to recv, got 0 bytes."),
]
CONFIGURATION_ERRORS = [
    RuntimeError("[gloo/transport/tcp/device.cc:84] Unable to find address for: eth9"),
    RuntimeError("ProcessGroupGloo::allreduce: invalid tensor type"),
    dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected : rank 0 and rank 1"),
    dist.DistBackendError("ncclInternalError: Bootstrap : no socket interface found"),
    dist.DistBackendError("ncclSystemError: segment /dev/shm/nccl-a: No space left on device"),
    ImportError("libnccl.so.2: cannot open shared object file"),
]


def send_from_worker(error):
    """Return `error` as the trial's driver receives it."""
    try:
        with translate_disk_full_errors():
            raise error
    except Exception as raised:
        annotate_worker_error(raised, "node-id", "gpu2 (10.8.0.2)")
        return pickle.loads(pickle.dumps(raised))


@pytest.mark.parametrize("error", NETWORK_ERRORS)
def test_network_error_is_transient(error):
    assert classify_failure([send_from_worker(error)], "").kind is FailureKind.TRANSIENT


@pytest.mark.parametrize("error", CONFIGURATION_ERRORS)
def test_other_collective_error_is_permanent(error):
    assert classify_failure([send_from_worker(error)], "").kind is FailureKind.PERMANENT


@pytest.mark.parametrize("error", NETWORK_ERRORS + CONFIGURATION_ERRORS)
def test_failure_keeps_the_errors_text_host_and_traceback(error):
    failure = classify_failure([send_from_worker(error)], "")
    assert f"on gpu2 (10.8.0.2): {type(error).__name__}: {error}" in failure.cause
    assert "On gpu2 (10.8.0.2):\nTraceback" in failure.details
    assert "in send_from_worker" in failure.details


@pytest.mark.parametrize(
    ("error", "expected_node_id"),
    [(MemoryError(), "node-id"), (OSError("No space left on device"), "node-id"), (KeyError("a bug"), None)],
)
def test_failure_names_its_node_only_if_another_node_might_succeed(error, expected_node_id):
    assert classify_failure([send_from_worker(error)], "").node_id == expected_node_id


def test_lost_worker_is_the_root_cause_of_its_peers_network_errors():
    errors = [RuntimeError("gloo: Connection reset by peer"), WorkerLostError("a worker was lost")]
    assert classify_failure(errors, "").cause == "a worker was lost"
