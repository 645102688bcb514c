"""All access to DeepSpeed's private attributes, chiefly to save and restore Adam's state by parameter name.

A checkpoint must load at any worker count and ZeRO stage, which DeepSpeed's own checkpoints do not. Its public
`safe_get_full_optimizer_state` and `safe_set_full_optimizer_state` cannot replace this module (DeepSpeed 0.20):

- They need a priming step before the state exists, and do not cover Adam's `step`.
- With several parameter groups at stages 1 and 2, they fail until a private method relinks the state.
- At stage 3, the setter fails on a parameter whose size the worker count does not divide.
"""

import logging
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from panurge.training.process_group import COLLECTIVE_TIMEOUT

_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _Fragment:
    """The contiguous range of a flattened parameter that this rank optimizes."""

    partition: Tensor
    """The tensor that Adam updates. Under ZeRO it joins fragments of many parameters."""
    partition_start: int
    parameter_start: int
    length: int

    @property
    def partition_slice(self) -> slice:
        return slice(self.partition_start, self.partition_start + self.length)

    @property
    def parameter_slice(self) -> slice:
        return slice(self.parameter_start, self.parameter_start + self.length)


class ShardedAdamState:
    """Converts Adam's state between ZeRO's partitions and whole tensors named `<parameter>/<moment or step>`.

    Args:
        engine: The DeepSpeed engine.
        adam: The optimizer that `engine` wraps.
        groups: The parameters of each of `adam`'s groups, by name.
    """

    def __init__(self, engine: Any, adam: torch.optim.Optimizer, groups: list[dict[str, nn.Parameter]]) -> None:
        self._adam = adam
        self._device = engine.device
        self._zero_stage = int(engine.zero_optimization_stage())
        self._shapes: dict[str, torch.Size] = {}
        self._fragments: dict[str, _Fragment] = {}
        for group_index, group in enumerate(groups):
            for name, parameter in group.items():
                # ZeRO-3 empties a parameter, and keeps its shape in `ds_shape`.
                self._shapes[name] = getattr(parameter, "ds_shape", parameter.shape)
                self._fragments[name] = self._locate_fragment(engine.optimizer, group_index, parameter)

    def gather_state(self) -> dict[str, Tensor]:
        """Return the whole state on the CPU on rank 0, and an empty dict on other ranks. This is a collective call."""
        gathered = {}
        for name, fragment in self._fragments.items():
            state = self._get_partition_state(fragment.partition)
            shape = self._shapes[name]
            moments = torch.zeros(len(_MOMENTS), shape.numel(), device=self._device)
            for values, moment in zip(moments, _MOMENTS, strict=True):
                values[fragment.parameter_slice] = state[moment].flatten()[fragment.partition_slice]
            if self._zero_stage:
                dist.reduce(moments, 0)  # the fragments are disjoint, so their sum is the whole
            if dist.get_rank() == 0:
                for values, moment in zip(moments, _MOMENTS, strict=True):
                    gathered[f"{name}/{moment}"] = values.view(shape).to("cpu", copy=True)
                gathered[f"{name}/step"] = state["step"].to("cpu", copy=True)
        return gathered

    def restore_state(self, saved: dict[str, Tensor]) -> None:
        """Load this rank's fragments. A parameter that `saved` lacks, such as a just unfrozen one, starts at step 0."""
        for name, fragment in self._fragments.items():
            if f"{name}/step" not in saved:
                continue
            state = self._get_partition_state(fragment.partition)
            state["step"].copy_(saved[f"{name}/step"])
            for moment in _MOMENTS:
                values = saved[f"{name}/{moment}"].flatten()[fragment.parameter_slice]
                state[moment].view(-1)[fragment.partition_slice].copy_(values)

    def _locate_fragment(self, zero_optimizer: Any, group_index: int, parameter: Any) -> _Fragment:
        if self._zero_stage == 0:
            return _Fragment(parameter, 0, 0, parameter.numel())
        if self._zero_stage == 3:
            parameter_id = zero_optimizer.get_param_id(parameter)
            partition_index, partition_start, padded_length = zero_optimizer.grad_position[parameter_id]
            # Each rank has an equal range, and the last ranges may be partly or wholly padding.
            parameter_start = min(dist.get_rank() * padded_length, parameter.ds_numel)
            length = min(padded_length, parameter.ds_numel - parameter_start)
            partition = zero_optimizer.fp32_partitioned_groups_flat[partition_index]
            return _Fragment(partition, partition_start, parameter_start, length)

        partition = zero_optimizer.single_partition_of_fp32_groups[group_index]
        mapping = parameter._hp_mapping
        if mapping is None:  # other ranks hold the whole parameter
            return _Fragment(partition, 0, 0, 0)
        address = mapping.lp_fragment_address
        return _Fragment(partition, mapping.hp_fragment_address.start, address.start, address.numel)

    def _get_partition_state(self, partition: Tensor) -> dict[str, Tensor]:
        """Return Adam's state for `partition`, creating it if Adam has not stepped yet."""
        state = self._adam.state[partition]
        if not state:
            state.update({moment: torch.zeros_like(partition) for moment in _MOMENTS})
            state["step"] = torch.zeros((), device=partition.device)
        return state


def mark_zero3_leaf(module: nn.Module) -> None:
    """Make ZeRO-3 gather and release all parameters of `module` together."""
    from deepspeed.utils import set_z3_leaf_module

    set_z3_leaf_module(module, True)
    if any(parameter.requires_grad for parameter in module.parameters()):
        # ZeRO ends a leaf's backward pass when its input receives a gradient, or immediately if it requires none.
        module.register_forward_pre_hook(lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]))


def get_sharded_gradient_norm(engine: Any) -> float:
    """Return the global gradient norm at ZeRO stages 1 to 3. It is valid between the reduction and Adam's step."""
    return float(engine.optimizer._global_grad_norm)


def create_deepspeed_group() -> None:
    """Create the process group of DeepSpeed's collectives, with `COLLECTIVE_TIMEOUT`. This is a collective call.

    DeepSpeed would otherwise clone the default group without a timeout, which gives NCCL's default of 10 minutes.
    """
    if dist.get_world_size() > 1:
        load_deepspeed().utils.groups._WORLD_GROUP = dist.new_group(timeout=COLLECTIVE_TIMEOUT)


def load_deepspeed() -> Any:
    """Import and configure DeepSpeed, and return its module."""
    import deepspeed.ops
    import deepspeed.utils.groups

    # On a CPU, DeepSpeed would spend a minute compiling this op, which only its own launcher uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(logging.ERROR)
    import_module("torch._dynamo")  # Adam would otherwise import it during the first update
    return deepspeed
