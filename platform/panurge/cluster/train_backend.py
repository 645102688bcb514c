"""The Ray Train backend that tells workers where to rendezvous.

Train's controller process imports this module, so it must not import torch: that would cost seconds for each trial.
"""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

from panurge.cluster.addresses import create_rendezvous_url, get_local_host

RENDEZVOUS_VARIABLE = "PANURGE_RENDEZVOUS_URL"
_SHUTDOWN_TIMEOUT_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass
class RendezvousConfig(BackendConfig):
    """Gives each worker `RENDEZVOUS_VARIABLE`, and leaves joining the process group to the training function.

    Ray's torch backend joins before the device is selected, and reports a failure to join without its node.
    """

    scratch_directory: Path
    """On the node of the trial's driver, where Train also runs its controller."""
    use_file_store: bool
    """Whether the workers rendezvous through a file. A TCP store accepts writes from anyone, on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _RendezvousBackend

    @property
    def hosts_path(self) -> Path:
        return self.scratch_directory / "hosts.json"

    def read_worker_hosts(self) -> dict[int, str]:
        """Return each rank's host, which Ray's error for a dead worker may omit. Empty if no worker started."""
        if not self.hosts_path.exists():
            return {}
        return dict(enumerate(json.loads(self.hosts_path.read_text())))


class _RendezvousBackend(Backend):
    # NCCL uses peer-to-peer transfers only between GPUs that are visible to both processes.
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: RendezvousConfig) -> None:
        hosts = worker_group.execute(get_local_host)
        backend_config.hosts_path.write_text(json.dumps(hosts))
        if backend_config.use_file_store:
            url = f"file://{backend_config.scratch_directory}/rendezvous"
        else:
            url = worker_group.execute_single(0, create_rendezvous_url)
        worker_group.execute(_set_rendezvous_url, url=url)

    def on_shutdown(self, worker_group: Any, backend_config: RendezvousConfig) -> None:
        """Release the workers' communicators before Train kills their processes."""
        if len(worker_group) == 1:
            return
        try:
            ray.get(worker_group.execute_async(_destroy_process_group), timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            logger.debug("The process group was not destroyed within the timeout", exc_info=True)


def _destroy_process_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _set_rendezvous_url(url: str) -> None:
    os.environ[RENDEZVOUS_VARIABLE] = url
