"""Checks that a node can run a job's workers, before any is placed there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from panurge.results.leases import read_driver
from panurge.storage import open_store
from panurge.storage.base import StoreError
from panurge.storage.cache_eviction import check_window_capacity, ensure_capacity
from panurge_models.errors import InputError
from panurge_models.inference.bundle import download_part
from panurge_models.plugins import list_entry_points
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.pretrained.references import Pretrained


@dataclass(frozen=True)
class NodeRequirements:
    storage_uri: str
    driver_id: str
    """A node that can read this driver's record has the same store as the driver."""
    hub_encoders: Sequence[tuple[str, str]]
    """The Hub id and the revision of each encoder."""
    hub_parts: Sequence[tuple[str, Pretrained]]
    """The role and the reference of each other pretrained part."""
    plugins: Sequence[tuple[str, str]]
    """The group and the name of each entry point that the job uses."""
    extra_checks: Sequence[Callable[[], None]]
    cache_bytes: int
    """The capacity that the node's cache must have."""

    def check_node(self) -> None:
        """Raise if the calling node fails a requirement. This also downloads the pretrained models to it."""
        store = open_store(self.storage_uri)
        if read_driver(store, self.driver_id) is None:
            raise StoreError(
                f"The node does not see the store {store.uri}. "
                "Set storage to an s3:// URI, and use the same AWS_ENDPOINT_URL on all hosts."
            )
        store.check_writable()
        ensure_capacity(0)
        check_window_capacity(self.cache_bytes)
        for hub_id, revision in self.hub_encoders:
            download_snapshot(hub_id, revision)
        for role, part in self.hub_parts:
            download_part(role, part)
        for group, name in self.plugins:
            if name not in list_entry_points(group):
                raise InputError(f"The node lacks the package that adds {name} to {group}. Install it on every node.")
        for check in self.extra_checks:
            check()
