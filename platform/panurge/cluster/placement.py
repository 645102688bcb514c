"""Decides which nodes a trial may use, how trials share them, and what `auto` settings resolve to on them."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from panurge.config.schema.job import Cluster
from panurge.training.devices import Gpu, Machine
from panurge_models.encoders.spec import Precision
from panurge_models.errors import InputError

# A core decodes about 2,500 seconds of FLAC a second, and an H100 can train Sténo on 8,000.
_MAX_CORES_PER_GPU_WORKER = 8
# Larger micro-batches than these are no faster.
_MAX_CPU_MICRO_BATCH_SECONDS = 60
_MAX_GPU_MICRO_BATCH_SECONDS = 4000
# The memory of a worker's libraries, head and activations.
_WORKER_OVERHEAD_GIBIBYTES = 4
# Keeps a quotient that is an integer but for floating-point error from being rounded down.
_ROUNDING_TOLERANCE = 1e-6
_GPU_ONLY_KEYS = ("gpu", "gpu_fraction", "max_gpus")


@dataclass(frozen=True)
class Placement:
    """How a job's trials share the cluster. A slot is the resources of one worker."""

    settings: Cluster
    use_gpu: bool
    cores_per_worker: int
    concurrent_trials: int
    slot_count: int
    """The maximum number of workers that the job has at once."""
    core_fraction: float = 1.0
    """The fraction of its cores that a worker reserves. Under 1 if there are more workers than cores."""

    @property
    def resources(self) -> dict[str, float]:
        """The Ray resources of one worker."""
        resources = {"CPU": self.cores_per_worker * self.core_fraction}
        if self.use_gpu:
            resources["GPU"] = self.settings.gpu_fraction
        return resources

    def get_worker_count(self, trial_count: int) -> int:
        """Return the number of workers for each trial in a group of `trial_count`."""
        concurrent_count = max(1, min(self.concurrent_trials, trial_count))
        return min(self.settings.max_workers, self.slot_count // concurrent_count)

    def split_into_groups(self, trial_count: int) -> list[int]:
        """Return the sizes of the groups of trials to run one after another.

        The remainder after the full rounds of `concurrent_trials` runs separately if that gives it more workers.
        """
        remainder = trial_count % self.concurrent_trials
        if remainder and self.get_worker_count(remainder) > self.get_worker_count(trial_count):
            return [remainder, trial_count - remainder]
        return [trial_count]

    def estimate_relative_duration(self, trial_count: int) -> float:
        """Return the duration of `trial_count` equal trials, as a multiple of one trial's duration on one worker."""
        return sum(
            math.ceil(group_size / self.concurrent_trials) / self.get_worker_count(group_size)
            for group_size in self.split_into_groups(trial_count)
        )

    def count_slots(self, resources: Mapping[str, float]) -> int:
        """Return the number of workers that fit in one node's `resources`."""
        slot_count = min(resources.get(name, 0) / amount for name, amount in self.resources.items())
        if self.use_gpu:
            slot_count = min(slot_count, resources.get("GPU", 0) * _count_workers_per_gpu(self.settings))
        return int(slot_count + _ROUNDING_TOLERANCE)


@dataclass(frozen=True)
class Allocation:
    """The workers that a trial can start now."""

    worker_count: int
    on_one_host: bool
    torch_build: str = ""
    """The build that the hosts must have, unless `on_one_host`."""


@dataclass(frozen=True)
class Shortage:
    """A trial must wait for resources."""

    description: str
    """What the trial needs and what is free, to follow the words "waiting for"."""


def _count_workers_per_gpu(settings: Cluster) -> int:
    return int(1 / settings.gpu_fraction + _ROUNDING_TOLERANCE)


def _format_quantity(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _is_requested_type(gpu: Gpu, settings: Cluster) -> bool:
    """Return whether `cluster.gpu` allows `gpu`. V100 matches a V100S, but L4 does not match an L40S."""
    if not settings.gpu:
        return True
    names = [settings.gpu] if isinstance(settings.gpu, str) else settings.gpu
    for name in names:
        words = re.split(r"[\s-]+", name.strip())
        pattern = r"[\s-]*".join(map(re.escape, words))
        if re.search(rf"\b{pattern}(?!\d)", gpu.name, re.IGNORECASE):
            return True
    return False


def _has_bf16(gpu: Gpu) -> bool:
    # torch.cuda.is_bf16_supported() is true on a V100, which only emulates it.
    return gpu.capability >= (8, 0)


def is_suitable(machine: Machine, settings: Cluster, use_gpu: bool, precision: Precision | None = None) -> bool:
    """Return whether a worker can run on `machine`. Ray may assign any GPU of a node, so all of them must qualify."""
    if not use_gpu:
        return not machine.gpus
    return bool(machine.gpus) and all(
        _is_requested_type(gpu, settings) and (precision != "bf16" or _has_bf16(gpu)) for gpu in machine.gpus
    )


def select_usable_machines(
    machines: Sequence[Machine], settings: Cluster, precision: Precision | None = None
) -> list[Machine]:
    """Return the `machines` that suit `settings` and `precision`. If any has a GPU, those without one are excluded."""
    gpus = [gpu for machine in machines for gpu in machine.gpus]
    use_gpu = bool(gpus)
    if not use_gpu:
        _reject_gpu_settings(settings)
    if not machines:
        raise InputError("No node of the cluster offers a CPU core. Start a worker node.")

    matching_machines = [machine for machine in machines if is_suitable(machine, settings, use_gpu)]
    if not matching_machines:
        inventory = ", ".join(f"{count} x {name}" for name, count in Counter(gpu.name for gpu in gpus).items())
        message = f"cluster.gpu is {settings.gpu}, and no node has only such GPUs. The cluster has {inventory}."
        raise InputError(message, key="cluster.gpu")

    usable_machines = [machine for machine in matching_machines if is_suitable(machine, settings, use_gpu, precision)]
    if not usable_machines:
        gpu_name = next(gpu.name for gpu in matching_machines[0].gpus if not _has_bf16(gpu))
        message = f"This job trains in bf16, which a {gpu_name} lacks. Set train.precision to fp16."
        raise InputError(message, key="train.precision")
    return usable_machines


def _reject_gpu_settings(settings: Cluster) -> None:
    for name in _GPU_ONLY_KEYS:
        if getattr(settings, name) != Cluster.model_fields[name].default:
            key = f"cluster.{name}"
            raise InputError(f"{key} has no effect, since the cluster has no GPU. Set it to null.", key=key)


def group_by_torch_build(machines: Sequence[Machine]) -> dict[str, list[Machine]]:
    """Group `machines` by torch build. A trial spans one group: NCCL's and Gloo's protocols differ between builds."""
    groups: dict[str, list[Machine]] = {}
    for machine in machines:
        groups.setdefault(machine.torch_build, []).append(machine)
    return groups


def count_slots_by_build(slot_counts: Sequence[int], torch_builds: Sequence[str]) -> Counter[str]:
    """Sum `slot_counts`, which has an item for each host, over the hosts of each torch build."""
    counts: Counter[str] = Counter()
    for slot_count, torch_build in zip(slot_counts, torch_builds, strict=True):
        counts[torch_build] += slot_count
    return counts


def plan_placement(machines: Sequence[Machine], settings: Cluster, trial_count: int) -> Placement:
    """Divide `machines`, from `select_usable_machines`, among `trial_count` trials.

    `trial_count` includes finished trials: the thread count affects rounding, so it must be the same after a resume.
    """
    use_gpu = bool(machines[0].gpus)
    workers_per_gpu = _count_workers_per_gpu(settings)
    host_slot_counts = [
        min(len(machine.gpus) * workers_per_gpu, machine.core_count) if use_gpu else machine.core_count
        for machine in machines
    ]
    _check_capacity(machines, host_slot_counts, settings.min_workers)

    slot_count = sum(host_slot_counts)
    if settings.max_gpus:
        slot_count = min(slot_count, settings.max_gpus * workers_per_gpu)
    concurrent_trials = min(trial_count, slot_count // settings.min_workers)
    # A trial spans hosts only if no single host can hold it.
    if single_host_trial_count := sum(count // settings.min_workers for count in host_slot_counts):
        concurrent_trials = min(concurrent_trials, single_host_trial_count)

    if use_gpu:
        available_cores = min(machine.core_count // (len(machine.gpus) * workers_per_gpu) for machine in machines)
        cores_per_worker = max(1, min(_MAX_CORES_PER_GPU_WORKER, available_cores))
    else:
        worker_count = min(settings.max_workers, slot_count // concurrent_trials) * concurrent_trials
        cores_per_worker = max(
            cores for cores in range(1, slot_count + 1) if _count_cpu_slots(machines, cores) >= worker_count
        )
        slot_count = _count_cpu_slots(machines, cores_per_worker)
    return Placement(settings, use_gpu, cores_per_worker, concurrent_trials, slot_count)


def _count_cpu_slots(machines: Sequence[Machine], cores_per_worker: int) -> int:
    return sum(machine.core_count // cores_per_worker for machine in machines)


def _check_capacity(machines: Sequence[Machine], host_slot_counts: Sequence[int], min_workers: int) -> None:
    """Raise `InputError` unless the hosts of one torch build have `min_workers` slots."""
    slot_count = sum(host_slot_counts)
    if min_workers > slot_count:
        capacity = _format_quantity(slot_count, "GPU" if machines[0].gpus else "core")
        raise InputError(
            f"cluster.workers asks for {min_workers} workers, and the cluster has {capacity} for this job. "
            "Lower it: the effective batch stays the same.",
            key="cluster.workers",
        )
    slots_by_build = count_slots_by_build(host_slot_counts, [machine.torch_build for machine in machines])
    max_build_slot_count = max(slots_by_build.values())
    if min_workers > max_build_slot_count:
        builds = "; ".join(
            f"{build} on {', '.join(machine.host for machine in group)}"
            for build, group in group_by_torch_build(machines).items()
        )
        raise InputError(
            f"cluster.workers asks for {min_workers} workers, and at most {max_build_slot_count} can have the same "
            f"torch build ({builds}). Lower it, or install one build on every node.",
            key="cluster.workers",
        )


def oversubscribe_cores(
    placement: Placement, machines: Sequence[Machine], trial_count: int, pretrained_bytes: float
) -> Placement:
    """Run all trials at once on a single CPU host, if a second round would leave cores idle and memory allows."""
    if placement.use_gpu or len(machines) > 1 or placement.settings.max_workers > 1:
        return placement
    if not placement.slot_count < trial_count < 2 * placement.slot_count:
        return placement
    required_gibibytes = _WORKER_OVERHEAD_GIBIBYTES + pretrained_bytes / 2**30
    if machines[0].memory_gibibytes / trial_count < required_gibibytes:
        return placement
    # Rounded down, so that the workers' fractions never add up to more than the host has.
    core_fraction = 1000 * placement.slot_count // trial_count / 1000
    return replace(placement, concurrent_trials=trial_count, slot_count=trial_count, core_fraction=core_fraction)


def allocate_workers(
    placement: Placement,
    target_worker_count: int,
    total_slots: Sequence[int],
    free_slots: Sequence[int],
    torch_builds: Sequence[str],
) -> Allocation | Shortage:
    """Return the workers that a trial can start now, or what it must wait for.

    `total_slots`, `free_slots` and `torch_builds` each have one item for each usable host.
    """
    settings = placement.settings
    total_by_build = count_slots_by_build(total_slots, torch_builds)
    free_by_build = count_slots_by_build(free_slots, torch_builds)
    torch_build, free_count = max(free_by_build.items(), key=lambda item: item[1], default=("", 0))
    min_workers = settings.min_workers
    if isinstance(settings.workers, int):
        # A fixed worker count holds while the cluster has the capacity. After losing hosts, a trial uses fewer.
        capacity = max(total_by_build.values(), default=0)
        min_workers = max(1, min(settings.workers, capacity))

    worker_count = max(min_workers, min(target_worker_count, free_count))
    on_one_host = max(total_slots, default=0) >= worker_count
    worker_count = min(worker_count, max(free_slots, default=0) if on_one_host else free_count)
    if worker_count >= min_workers:
        return Allocation(worker_count, on_one_host, "" if on_one_host else torch_build)

    requirement = _format_quantity(min_workers, "GPU" if placement.use_gpu else "worker slot")
    if on_one_host and min_workers > 1:
        requirement += " on one host"
    if not on_one_host and len(total_by_build) > 1:
        requirement += " with the same torch build"
    return Shortage(f"{requirement}; {sum(free_slots)} of {sum(total_slots)} are free")


def select_precision(machines: Sequence[Machine]) -> Precision:
    """Return the precision that `train.precision: auto` resolves to on `machines`."""
    gpus = [gpu for machine in machines for gpu in machine.gpus]
    if not gpus:
        return "bf16" if all(machine.cpu_has_bf16 for machine in machines) else "fp32"
    return "bf16" if all(map(_has_bf16, gpus)) else "fp16"


def get_worker_memory_gibibytes(machines: Sequence[Machine], placement: Placement) -> float:
    """Return the minimum memory that a worker may get on `machines`."""
    if placement.use_gpu:
        gpu_gibibytes = min(gpu.memory_gibibytes for machine in machines for gpu in machine.gpus)
        return gpu_gibibytes * placement.settings.gpu_fraction
    worker_cores = placement.resources["CPU"]
    host_gibibytes = min(machine.memory_gibibytes * min(1, worker_cores / machine.core_count) for machine in machines)
    return host_gibibytes / 2  # the other half is left for everything else on the host


def get_max_micro_batch_seconds(placement: Placement) -> float:
    return _MAX_GPU_MICRO_BATCH_SECONDS if placement.use_gpu else _MAX_CPU_MICRO_BATCH_SECONDS
