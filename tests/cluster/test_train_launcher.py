from types import SimpleNamespace

import pytest

from panurge.cluster import train_launcher
from panurge.cluster.placement import plan_placement
from panurge.config.schema.job import Cluster
from panurge.training.devices import Machine

SPEC = SimpleNamespace(trial_id="trial", recipe=SimpleNamespace(precision="fp32"))
TORCH_BUILDS = {"a": "2.16.0", "b": "2.14.1", "c": "2.16.0"}


@pytest.fixture
def launcher(monkeypatch):
    """A launcher for two workers, on three nodes of one core whose torch builds differ."""
    machines = {
        node_id: Machine(1, [], False, node_id=node_id, torch_build=build) for node_id, build in TORCH_BUILDS.items()
    }
    nodes = {node_id: {"Resources": {"CPU": 1}} for node_id in machines}
    monkeypatch.setattr(train_launcher, "get_live_nodes", lambda: nodes)
    monkeypatch.setattr(train_launcher, "get_free_resources", lambda: {node_id: {"CPU": 1} for node_id in machines})
    monkeypatch.setattr(train_launcher, "_remove_placement_group", lambda trial_id: None)
    placement = plan_placement(list(machines.values()), Cluster(workers=[2, 2]), trial_count=1)
    return train_launcher.TrainLauncher(placement, 2, machines, requirements=None, is_embedded=False)


def test_workers_are_requested_only_on_nodes_with_the_same_torch_build(launcher):
    assert launcher.find_wait_reason(SPEC) is None
    assert launcher.build_scaling_config(memory_bytes=1).label_selector == {"ray.io/node-id": "in(a,c)"}


@pytest.mark.parametrize(("node_id", "can_run_elsewhere"), [("a", False), ("b", True)])
def test_trial_can_leave_a_node_only_if_one_torch_build_still_has_enough_slots(launcher, node_id, can_run_elsewhere):
    launcher.find_wait_reason(SPEC)
    assert launcher.exclude_node(SPEC.trial_id, node_id) == can_run_elsewhere
