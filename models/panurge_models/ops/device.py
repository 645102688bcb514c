"""Selects the device that a model runs on."""

import torch

from panurge_models.errors import InputError


def resolve_device(name: str | None = None) -> torch.device:
    """Return the device `name`, such as "cuda:1". The default is the accelerator if there is one, or else the CPU."""
    try:
        device = name or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        # `torch.device` accepts a device that this machine lacks. An allocation does not.
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"This machine has no device {name}. Try cpu.") from error
