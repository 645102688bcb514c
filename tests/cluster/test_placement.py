from types import SimpleNamespace

import pytest

from panurge.cluster.placement import (
    Allocation,
    Shortage,
    allocate_workers,
    oversubscribe_cores,
    plan_placement,
    select_usable_machines,
)
from panurge.config.schema.job import Cluster
from panurge.runner.registration import group_into_waves, register_trials
from panurge.training.devices import Gpu, Machine, detect_local_machine
from panurge_models.errors import InputError
from tests.support.trials import LocalJob

V100 = Gpu("V100", (7, 0), 32)
A100 = Gpu("A100", (8, 0), 80)


def make_machines(*gpu_lists):
    return [Machine(32, gpus, False, host=f"host{index}") for index, gpus in enumerate(gpu_lists)]


@pytest.mark.parametrize(
    ("machines", "settings", "trial_count", "expected"),
    [
        ([Machine(2, [], False)], {"workers": 2}, 4, (1, 2, {"CPU": 1})),
        ([Machine(2, [], False)], {}, 1, (1, 1, {"CPU": 2})),
        ([Machine(3, [], False)] * 2, {"workers": 3}, 1, (1, 3, {"CPU": 1})),
        (make_machines([A100] * 4, []), {"workers": 2}, 9, (2, 2, {"CPU": 8, "GPU": 1})),
        (make_machines([A100] * 3, [A100] * 3), {"workers": 2}, 9, (2, 2, {"CPU": 8, "GPU": 1})),
        (make_machines([A100] * 4, [A100] * 4), {"workers": [1, 4]}, 3, (3, 2, {"CPU": 8, "GPU": 1})),
        (make_machines([A100] * 4, [A100] * 4), {"workers": [2, 4], "max_gpus": 5}, 9, (2, 2, {"CPU": 8, "GPU": 1})),
        (make_machines([A100] * 4, [A100] * 4), {"workers": [1, 8], "max_gpus": 3}, 1, (1, 3, {"CPU": 8, "GPU": 1})),
        (make_machines([A100] * 4), {"gpu_fraction": 0.3, "max_gpus": 3}, 99, (9, 1, {"CPU": 2, "GPU": 0.3})),
        (make_machines([A100] * 4, [V100] * 2), {"gpu": "v100"}, 9, (2, 1, {"CPU": 8, "GPU": 1})),
    ],
)
def test_placement_stays_within_the_cluster_and_the_job_limits(machines, settings, trial_count, expected):
    placement = plan_placement(select_usable_machines(machines, Cluster(**settings)), Cluster(**settings), trial_count)
    assert (placement.concurrent_trials, placement.get_worker_count(trial_count), placement.resources) == expected


@pytest.mark.parametrize(
    ("workers", "total", "free", "expected"),
    [
        (2, [4, 4], [1, 2], Allocation(2, True)),
        (2, [4, 4], [1, 1], Shortage("2 GPUs on one host; 2 of 8 are free")),
        (6, [4, 4], [4, 4], Allocation(6, False)),
        (6, [4, 4], [4, 1], Shortage("6 GPUs; 5 of 8 are free")),
        (6, [4], [4], Allocation(4, True)),
        ([1, 4], [4, 4], [2, 3], Allocation(3, True)),
        ([5, 6], [4], [4], Shortage("5 GPUs; 4 of 4 are free")),
        (2, [], [], Shortage("1 GPU; 0 of 0 are free")),
    ],
)
def test_trial_packs_onto_one_host_shrinks_after_losing_hosts_or_reports_its_shortage(workers, total, free, expected):
    placement = plan_placement(make_machines([A100] * 4, [A100] * 4), Cluster(workers=workers), 1)
    assert allocate_workers(placement, placement.get_worker_count(1), total, free, [""] * len(total)) == expected


@pytest.mark.parametrize(
    ("workers", "torch_builds", "free", "expected"),
    [
        (6, "aba", [4, 4, 4], Allocation(6, False, "a")),
        (6, "aba", [4, 4, 1], Shortage("6 GPUs with the same torch build; 9 of 12 are free")),
        (6, "abc", [4, 4, 4], Allocation(4, True)),
        ([1, 12], "abb", [4, 4, 4], Allocation(8, False, "b")),
        (2, "aba", [0, 4, 0], Allocation(2, True)),
    ],
)
def test_trial_spans_only_hosts_with_the_same_torch_build(workers, torch_builds, free, expected):
    placement = plan_placement(make_machines(*[[A100] * 4] * 3), Cluster(workers=workers), 1)
    assert allocate_workers(placement, placement.get_worker_count(1), [4, 4, 4], free, list(torch_builds)) == expected


def test_more_workers_than_any_torch_build_has_is_rejected():
    machines = [Machine(32, [A100] * 2, False, host=f"host{minor}", torch_build=f"2.1{minor}") for minor in (4, 6)]
    assert plan_placement(machines, Cluster(workers=2), 2).concurrent_trials == 2
    with pytest.raises(InputError, match=r"at most 2 .* \(2.14 on host4; 2.16 on host6\)"):
        plan_placement(machines, Cluster(workers=4), 1)


@pytest.mark.parametrize(
    ("gpu", "expected"), [("L4", [0]), ("l40s", [1]), ("V100", [2]), (["A100 SXM4", "L4"], [0, 3]), ("A10", [4])]
)
def test_gpu_type_matches_the_usual_spellings(gpu, expected):
    names = ["NVIDIA L4", "NVIDIA L40S", "Tesla V100S-PCIE-32GB", "NVIDIA A100-SXM4-80GB", "NVIDIA A10"]
    machines = make_machines(*([Gpu(name, (8, 0), 24)] for name in names))
    assert select_usable_machines(machines, Cluster(gpu=gpu)) == [machines[index] for index in expected]


def test_bf16_trials_use_only_hosts_that_support_it(tmp_path, corpus):
    machines = make_machines([V100] * 2, [A100], [A100, V100])
    plan = LocalJob(tmp_path, corpus).make_plan("train.precision=bf16", "sweep.seeds=[1, 2]", machines=machines)
    assert plan.machines == [machines[1]]
    assert plan.placement.concurrent_trials == 1
    assert plan.worker_gibibytes == 80
    with pytest.raises(InputError, match="asks for 2 workers, and the cluster has 1 GPU for this job"):
        LocalJob(tmp_path, corpus).make_plan("train.precision=bf16", "cluster.workers=2", machines=machines)


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        ({"cluster.gpu": "H100"}, [A100] * 2, "cluster.gpu is H100.* 2 x A100"),
        ({"cluster.max_gpus": 2}, [], "has no effect, since the cluster has no GPU"),
        ({"cluster.gpu_fraction": 0.5, "cluster.workers": 2}, [A100] * 2, "cannot share a GPU"),
        ({"cluster.workers": [3, 2]}, [A100] * 4, "minimum first"),
        ({"cluster.workers": 2, "cluster.max_gpus": 1}, [A100] * 4, "one trial takes 2"),
        ({"cluster.offload_optimizer": True, "cluster.zero_stage": 0}, [A100], "zero_stage of 1 or more"),
    ],
)
def test_unsatisfiable_cluster_key_is_rejected_with_its_line(tmp_path, corpus, settings, gpus, message):
    with pytest.raises(InputError, match=rf"tones.yaml:\d+: .*{message}"):
        LocalJob(tmp_path, corpus, settings).make_plan(machines=make_machines(gpus))


def test_more_workers_than_slots_is_rejected_during_planning(tmp_path, corpus):
    with pytest.raises(InputError, match=r"tones.yaml:\d+: .*asks for 4 workers, and the cluster has 2 GPUs"):
        LocalJob(tmp_path, corpus, {"cluster.workers": 4}).make_plan(machines=[Machine(16, [A100] * 2, False)])


@pytest.mark.parametrize(
    ("gpus", "expected"), [([V100], "fp16"), ([A100, V100], "fp16"), ([A100], "bf16"), ([], "fp32")]
)
def test_auto_precision_selects_bf16_only_where_it_is_not_emulated(tmp_path, corpus, gpus, expected):
    plan = LocalJob(tmp_path, corpus).make_plan("train.precision=auto", machines=[Machine(8, gpus, False)])
    assert [trial.stage.recipe.precision for trial in plan.trials.values()] == [expected]


def test_bf16_is_rejected_on_a_v100(tmp_path, corpus):
    with pytest.raises(InputError, match="which a V100 lacks"):
        LocalJob(tmp_path, corpus).make_plan("train.precision=bf16", machines=[Machine(8, [V100], False)])


def test_gpu_without_kernels_in_this_torch_build_is_named(monkeypatch):
    properties = SimpleNamespace(name="V100", major=7, minor=0, total_memory=1 << 35)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: properties)
    monkeypatch.setattr("torch.cuda.get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
    with pytest.raises(InputError, match="no kernels for a V100"):
        detect_local_machine()
    properties.minor = 5
    assert detect_local_machine().gpus == [Gpu("V100", (7, 5), 32)]


@pytest.mark.parametrize(
    ("workers", "trial_count", "expected", "relative_duration"),
    [
        ([1, 4], 9, [(1, 4), (8, 1)], 2.25),
        ([1, 4], 10, [(2, 2), (8, 1)], 2.5),
        ([1, 4], 11, [(11, 1)], 3),
        ([1, 4], 8, [(8, 1)], 2),
        ([1, 4], 2, [(2, 2)], 0.5),
        (1, 9, [(9, 1)], 3),
    ],
)
def test_remainder_trials_use_the_gpus_that_would_be_idle(workers, trial_count, expected, relative_duration):
    placement = plan_placement(make_machines([A100] * 4), Cluster(workers=workers), trial_count)
    assert [
        (count, placement.get_worker_count(count)) for count in placement.split_into_groups(trial_count)
    ] == expected
    assert placement.estimate_relative_duration(trial_count) == relative_duration


@pytest.mark.parametrize(
    ("machines", "width", "trial_count", "concurrent_trials", "cores"),
    [
        ([Machine(2, [], False, 24)], 768, 3, 3, 0.666),
        ([Machine(2, [], False, 24)], 768, 4, 2, 1),
        ([Machine(2, [], False, 24)], 1536, 3, 2, 1),
        ([Machine(2, [], False, 8)], 768, 3, 2, 1),
        ([Machine(1, [], False, 24)] * 2, 768, 3, 2, 1),
        ([Machine(8, [A100] * 2, False, 500)], 768, 3, 2, 4),
    ],
)
def test_cores_are_oversubscribed_only_on_a_single_cpu_host_with_enough_memory(
    machines, width, trial_count, concurrent_trials, cores
):
    placement = oversubscribe_cores(
        plan_placement(machines, Cluster(), trial_count), machines, trial_count, 28 * 144 * width**2
    )
    assert placement.concurrent_trials == concurrent_trials
    assert placement.resources["CPU"] == cores
    assert (
        sum(placement.count_slots({"CPU": machine.core_count, "GPU": len(machine.gpus)}) for machine in machines)
        == concurrent_trials
    )


def test_sweep_runs_its_remainder_separately_and_each_trial_once(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"sweep.seeds": [1, 2, 3], "cluster.workers": [1, 2]})
    plan = job.make_plan(machines=make_machines([A100] * 2))
    specs = register_trials(plan, "driver")
    first_wave, second_wave = group_into_waves(plan, specs)
    assert len(first_wave) == 1
    assert [spec.trial_id for spec in first_wave + second_wave] == [spec.trial_id for spec in specs]
