"""Describes a machine's devices, configures them, and gathers values across workers."""

import os
import re
from dataclasses import dataclass

import psutil
import torch
import torch.distributed as dist

from panurge_models.errors import InputError

_GIBIBYTE = 2**30


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    """The CUDA compute capability, as (major, minor)."""
    memory_gibibytes: float


@dataclass(frozen=True)
class Machine:
    core_count: int
    gpus: list[Gpu]
    cpu_has_bf16: bool
    memory_gibibytes: float = 16
    host: str = "this machine"
    """The machine's name in messages."""
    node_id: str = ""
    """The machine's Ray node id."""
    torch_build: str = ""
    """`torch.__version__`, such as 2.16.0+cu132. All workers of a trial must have the same build."""


def detect_local_machine(core_count: int | None = None) -> Machine:
    """Describe this machine. `core_count` overrides the detected number of cores.

    Raises:
        InputError: The installed torch cannot use this machine's GPUs.
    """
    gpus = _detect_gpus()
    _check_gpus_supported(gpus)
    return Machine(
        core_count=core_count or os.cpu_count() or 1,
        gpus=gpus,
        cpu_has_bf16=bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        memory_gibibytes=psutil.virtual_memory().total / _GIBIBYTE,
        torch_build=str(torch.__version__),
    )


def _detect_gpus() -> list[Gpu]:
    try:
        devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"PyTorch cannot use this machine's GPUs: {reason}") from error
    return [Gpu(device.name, (device.major, device.minor), device.total_memory / _GIBIBYTE) for device in devices]


def _check_gpus_supported(gpus: list[Gpu]) -> None:
    architectures = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    min_capability = divmod(min(map(int, architectures), default=0), 10)
    for gpu in gpus:
        if gpu.capability < min_capability:
            raise InputError(
                f"torch {torch.__version__} has no kernels for a {gpu.name}. "
                "Install the cu126 build of torch 2.14, as scripts/setup does."
            )


def get_device_name(device: torch.device) -> str:
    """Return the GPU's model name, or "CPU"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def configure_cudnn() -> None:
    """Apply the settings of `restrict_cudnn` to the whole process, so that they cover backward passes too."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.allow_tf32 = False


def synchronize_device(device: torch.device) -> None:
    """Synchronize `device` so that timers measure kernel execution, not kernel launch."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def all_gather_objects[Value](value: Value) -> list[Value]:
    """Return every rank's `value`, in rank order. This is a collective call."""
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
