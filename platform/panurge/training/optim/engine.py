"""Runs the updates of one phase with DeepSpeed: forward and backward passes, gradient reduction and Adam's step.

The set of trained parameters is fixed for the life of an engine. A frozen encoder is not given to it, so ZeRO neither
decays nor reduces those parameters, and Adam does not count steps for them. Unfreezing creates a new engine from the
last checkpoint.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from panurge.config.recipe import Recipe
from panurge.config.schema.job import Cluster
from panurge.results.throughput import Activity
from panurge.training.dataloading.loader import Batch, compute_loss
from panurge.training.divergence import UpdateLimits
from panurge.training.optim.cuda_graphs import GraphedPass
from panurge.training.optim.lr_schedule import compute_learning_rates
from panurge.training.optim.zero_state import (
    ShardedAdamState,
    get_sharded_gradient_norm,
    load_deepspeed,
    mark_zero3_leaf,
)
from panurge.training.timer import ActivityTimer
from panurge_models.model import SpeechModel, is_text_model_tensor
from panurge_models.ops.kernels import is_asynchronous, release_cuda_graph_pool
from panurge_models.ops.packed_batch import HostCopy, to_device
from panurge_models.transformer import FusedModule

ADAM_BETAS = (0.9, 0.98)
# Loss scaling for fp16 starts low, because the loss is a sum over tokens and its gradients are already large.
INITIAL_LOSS_SCALE = 128.0
_MIN_LOSS_SCALE = 2.0**-10
_LOSS_SCALE_GROWTH_INTERVAL = 1000


@dataclass(frozen=True)
class UpdateResult:
    loss: float
    gradient_norm: float
    """The norm before clipping."""
    loss_scale: float
    """The scale for the next update."""
    is_applied: bool
    """False if the update was skipped."""
    flags: list[bool]
    """The values that `UpdateHooks.get_flags` returned on rank 0."""


@dataclass(frozen=True)
class UpdateHooks:
    on_passes_queued: Callable[[], object]
    """Called once an update's forward and backward passes are queued on the device."""
    get_flags: Callable[[], Sequence[bool]]
    """Returns values that reach all ranks from rank 0, in the all-reduce of the loss."""
    get_next_batches: Callable[[], Sequence[Batch] | None]
    """Returns the batches of the next update if their passes may be queued before this update returns."""


class _PassTotals(NamedTuple):
    """The sums over one rank's micro-batches."""

    summed_loss: Tensor
    loss_count: float


@dataclass
class _StepState:
    """What Adam's step hook needs of the current update. DeepSpeed calls Adam, so it cannot be an argument."""

    totals: Tensor
    """The loss, its count and the flags, summed over all ranks."""
    loss_scale: float
    limits: UpdateLimits
    stats: HostCopy | None = None
    """The mean loss, the gradient norm, whether the update is skipped, and the flags."""


class _GroupKey(NamedTuple):
    part: str
    """The part of the model, which selects the learning rate: "head", "text" or "encoder"."""
    has_weight_decay: bool


class _LossModule(nn.Module):
    """Computes the loss under our own autocast, because DeepSpeed disables one that surrounds its forward call."""

    def __init__(self, model: SpeechModel, recipe: Recipe) -> None:
        super().__init__()
        self.model = model
        self.recipe = recipe

    def forward(self, batch: Batch) -> tuple[Tensor, int]:
        return compute_loss(self.model, batch, self.recipe)


class Engine:
    """A model with its optimizer, wrapped by DeepSpeed.

    Args:
        model: A model that has been through `prepare_for_training`.
        recipe: The training settings.
        settings: The ZeRO stage and the offloading settings.
        device: This rank's device.
        timer: Receives the split between compute and communication.
        graphs: If given, it runs the forward and backward passes in place of DeepSpeed.
    """

    _step_state: _StepState

    def __init__(
        self,
        model: SpeechModel,
        recipe: Recipe,
        settings: Cluster,
        device: torch.device,
        timer: ActivityTimer,
        graphs: GraphedPass | None = None,
    ) -> None:
        deepspeed = load_deepspeed()
        is_single_rank = dist.get_world_size() == 1
        self.zero_stage = settings.get_effective_zero_stage(dist.get_world_size())
        self.model = model.to(device).train()
        self.recipe = recipe
        self.device = device
        self.timer = timer
        self.graphs = graphs
        # Not in fp16, where an overflow repeats the update, nor under ZeRO, whose step synchronizes anyway.
        self._queues_next_passes = is_asynchronous(device) and not self.zero_stage and recipe.precision != "fp16"
        self._next_pass_totals: _PassTotals | None = None
        self._adam_device = torch.device("cpu") if settings.offload_optimizer else device
        # The activity for everything between the last backward pass and the next update, except Adam's own step.
        self._step_activity: Activity = "compute" if is_single_rank else "communication"
        if self.zero_stage == 3:
            _mark_zero3_leaves(model)

        groups = _group_parameters(model)
        self.adam = _build_adam(groups, recipe)
        self.adam.register_step_pre_hook(self._before_adam_step)
        self.adam.register_step_post_hook(self._after_adam_step)
        config = _build_deepspeed_config(self.zero_stage, settings, device)
        self.deepspeed = deepspeed.initialize(model=_LossModule(model, recipe), optimizer=self.adam, config=config)[0]
        self.deepspeed.enable_backward_allreduce = bool(self.zero_stage) or not is_single_rank
        self.adam_state = ShardedAdamState(self.deepspeed, self.adam, list(groups.values()))

    @property
    def needs_equal_counts(self) -> bool:
        """Whether all ranks must run the same number of micro-batches. ZeRO-2 and ZeRO-3 communicate in each."""
        return self.zero_stage >= 2

    def prepare_batch(self, batch: Batch, reads_audio: bool) -> Batch:
        """Do the host work of a pass in advance. The loader calls this in its reader thread."""
        if not reads_audio:
            # Cached inputs are already frames, so their layout is that of the masks.
            batch.masks.prefetch(batch.inputs.layout, self.model.spec.frames_per_second, self.model.spec.width)
        elif self.model.encoder is not None:
            self.model.encoder.prefetch_masks(batch.masks, batch.inputs.layout)
        if self.graphs:
            return replace(batch, graph_inputs=self.graphs.prepare_inputs(batch))
        return batch

    def run_update(
        self, update: int, batches: Sequence[Batch], loss_scale: float, limits: UpdateLimits, hooks: UpdateHooks
    ) -> UpdateResult:
        """Run update number `update` on this rank's `batches`. This is a collective call.

        The update is skipped on all ranks if its loss or gradient norm is not finite or exceeds `limits`.
        """
        self._set_learning_rates(update, limits)
        if not self.model.training:
            self.model.train()
        scales_loss = self.recipe.precision == "fp16"
        while True:
            result = self._attempt_update(batches, loss_scale, limits, hooks)
            has_overflowed = scales_loss and math.isfinite(result.loss) and not math.isfinite(result.gradient_norm)
            if not has_overflowed or loss_scale <= _MIN_LOSS_SCALE:
                break
            # An fp16 overflow is retried and not skipped, so that the model trains on the same utterances.
            loss_scale /= 2
        if scales_loss and update % _LOSS_SCALE_GROWTH_INTERVAL == 0:
            return replace(result, loss_scale=2 * loss_scale)
        return result

    def gather_weights(self) -> dict[str, Tensor]:
        """Return the checkpoint's weights in fp32 on the CPU, without frozen pretrained ones. A collective call."""
        from deepspeed.runtime.zero import GatheredParameters

        weights = {}
        for name, tensor in self.model.get_checkpoint_tensors().items():
            with GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")):
                weights[name] = tensor.detach().to("cpu", copy=True).contiguous()
        return weights

    def close(self) -> None:
        self.deepspeed.destroy()
        release_cuda_graph_pool()

    def _set_learning_rates(self, update: int, limits: UpdateLimits) -> None:
        rates = compute_learning_rates(self.recipe, update)
        # The text model is part of the head, so a rollback lowers both rates alike.
        factors = {"text": limits.rate_factors.get("head", 1.0), **limits.rate_factors}
        for group in self.adam.param_groups:
            group["lr"] = rates[group["part"]] * factors.get(group["part"], 1.0)

    def _attempt_update(
        self, batches: Sequence[Batch], loss_scale: float, limits: UpdateLimits, hooks: UpdateHooks
    ) -> UpdateResult:
        pass_totals = self._next_pass_totals or self._run_passes(batches, loss_scale, hooks)
        self._next_pass_totals = None
        flags = [float(flag and dist.get_rank() == 0) for flag in hooks.get_flags()]
        totals = to_device(torch.tensor([0.0, pass_totals.loss_count, *flags]), self.device)
        totals[0].copy_(pass_totals.summed_loss)
        step_state = _StepState(totals, loss_scale, limits)
        self._step_state = step_state

        with self.timer.measure(self._step_activity):
            if dist.get_world_size() > 1:
                dist.all_reduce(totals)
            self.deepspeed.step()
            # ZeRO does not call Adam, and so not its hook, if it finds an overflow.
            stats = step_state.stats or self._configure_adam_step(math.nan)

        # The device decides whether Adam steps, so the next passes can be queued before the host reads `stats`.
        if self._queues_next_passes and (next_batches := hooks.get_next_batches()):
            self._next_pass_totals = self._run_passes(next_batches, loss_scale, hooks)
        mean_loss, gradient_norm, is_skipped, *flags = stats.wait()  # the update's only synchronization
        return UpdateResult(mean_loss, gradient_norm, loss_scale, not is_skipped, list(map(bool, flags)))

    def _run_passes(self, batches: Sequence[Batch], loss_scale: float, hooks: UpdateHooks) -> _PassTotals:
        """Accumulate the gradients of `batches`."""
        if self.graphs:
            self.graphs.reset_gradients()
        losses = []
        total_count = 0.0
        for batch in batches:
            loss, count = self._run_forward_backward(batch, batch.weight * loss_scale)
            losses.append(loss.detach() * batch.weight)
            total_count += count * batch.weight
        pass_totals = _PassTotals(torch.stack(losses).sum(), total_count)
        hooks.on_passes_queued()
        return pass_totals

    def _run_forward_backward(self, batch: Batch, loss_scale: float) -> tuple[Tensor, int]:
        # Not `torch.manual_seed`, which also queues a stack trace for every accelerator that is absent.
        torch.default_generator.manual_seed(batch.dropout_seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(batch.dropout_seed)
        if self.graphs:
            return self.graphs.run_forward_backward(batch, loss_scale)
        loss, count = self.deepspeed(batch)
        self.deepspeed.backward(loss * loss_scale, scale_wrt_gas=False)
        return loss, count

    def _configure_adam_step(self, raw_gradient_norm: Tensor | float) -> HostCopy:
        """Compute on the device what Adam divides the gradients by and whether it skips its step.

        Args:
            raw_gradient_norm: The norm of the gradients as they are stored, before normalization and unscaling.

        Returns:
            `_StepState.stats`, whose copy to the host has been started.
        """
        state = self._step_state
        summed_loss, count = state.totals[:2].unbind()
        loss = summed_loss / count
        # DeepSpeed averages over ranks, but the gradient is the sum over ranks divided by the update's count.
        divisor = count * (state.loss_scale / dist.get_world_size())
        norm = (raw_gradient_norm / divisor).float()
        # Negated, so that a NaN, which fails every comparison, causes a skip.
        is_skipped = (~((loss < state.limits.loss) & (norm < state.limits.gradient_norm))).float()
        clipped_divisor = divisor * ((norm + 1e-6) / self.recipe.clip_norm).clamp(min=1)
        # These are the attributes through which a GradScaler drives a fused optimizer.
        vars(self.adam).update(
            grad_scale=clipped_divisor.to(self._adam_device), found_inf=is_skipped.to(self._adam_device)
        )
        state.stats = HostCopy(torch.cat([torch.stack([loss, norm, is_skipped]), state.totals[2:]]))
        return state.stats

    def _before_adam_step(self, adam: torch.optim.Optimizer, *_: Any) -> None:
        """Adam steps once per update at ZeRO stage 0, and once per parameter group at the other stages."""
        if not self.zero_stage:
            parameters = [parameter for group in adam.param_groups for parameter in group["params"]]
            for parameter in parameters:
                if parameter.grad is None:
                    # An all-reduce would give it a zero gradient, so weight decay must apply without one too.
                    parameter.grad = torch.zeros_like(parameter)
            norms = torch._foreach_norm([parameter.grad for parameter in parameters])
            self._configure_adam_step(torch.stack(norms).norm())
        elif self._step_state.stats is None:
            self._configure_adam_step(get_sharded_gradient_norm(self.deepspeed))
        self.timer.switch_activity("compute")

    def _after_adam_step(self, *_: Any) -> None:
        self.timer.switch_activity(self._step_activity)


def _mark_zero3_leaves(model: SpeechModel) -> None:
    leaves: list[nn.Module] = [module for module in model.modules() if isinstance(module, FusedModule)]
    if model.encoder is not None:
        leaves.extend(model.encoder.get_zero3_leaf_modules())
    for module in leaves:
        mark_zero3_leaf(module)


def _group_parameters(model: SpeechModel) -> dict[_GroupKey, dict[str, nn.Parameter]]:
    """Return the trained parameters by optimizer group and name. Biases and norms have no weight decay."""
    groups: dict[_GroupKey, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            part = "text" if is_text_model_tensor(name) else name.split(".")[0]
            groups.setdefault(_GroupKey(part, has_weight_decay=parameter.ndim > 1), {})[name] = parameter
    return groups


def _build_adam(groups: dict[_GroupKey, dict[str, nn.Parameter]], recipe: Recipe) -> torch.optim.AdamW:
    param_groups = [
        {
            "params": list(parameters.values()),
            "part": key.part,
            "weight_decay": recipe.weight_decay if key.has_weight_decay else 0.0,
        }
        for key, parameters in groups.items()
    ]
    return torch.optim.AdamW(param_groups, betas=ADAM_BETAS, eps=recipe.adam_eps, fused=True)


def _build_deepspeed_config(zero_stage: int, settings: Cluster, device: torch.device) -> dict[str, Any]:
    zero_config: dict[str, Any] = {
        "stage": zero_stage,
        "overlap_comm": False,
        "parameter_alignment": True,  # compiled blocks assume that each parameter is aligned to 16 bytes
        # Stage 1 reduces gradients once, after the backward passes, where this would only add two copies.
        "contiguous_gradients": zero_stage > 1 or settings.offload_optimizer,
        "reduce_bucket_size": 5_000_000,  # the default reserves 2 GB, and is slower
        "memory_efficient_linear": False,
    }
    if settings.offload_optimizer:
        zero_config["offload_optimizer"] = {"device": "cpu", "pin_memory": device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": 1,  # required but unused: `BatchSampler` forms the batches
        "managed_gradient_accumulation": False,
        "timers": {"throughput": {"enabled": False}},  # this timer would synchronize at each step
        "gradient_clipping": 0.0,  # DeepSpeed would clip before the division by the loss count
        "zero_optimization": zero_config,
        "zero_force_ds_cpu_optimizer": False,
    }
