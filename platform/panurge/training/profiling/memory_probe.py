"""Measures the memory of the worst-case micro-batches of a corpus, to choose the micro-batch size."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from panurge.results.records import read_record
from panurge.results.schemas import MemoryProbeRecord
from panurge.training.context import TrainingContext
from panurge.training.dataloading.feature_sources import FeatureSource, OnTheFlyFeatureSource
from panurge.training.dataloading.loader import Batch, build_masks, compute_loss
from panurge.training.failures import is_out_of_memory
from panurge.training.optim.model_setup import prepare_for_training
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.model import SpeechModel
from panurge_models.ops.packed_batch import PackedBatch

logger = logging.getLogger(__name__)

# The rest of a device's memory is left for fragmentation, the CUDA context, and the buffers of NCCL and ZeRO.
USABLE_FRACTION = 0.85
_SHRINK_FACTOR = 0.75
_FP32_BYTES = 4


def resolve_max_seconds(context: TrainingContext) -> float:
    """Return the maximum audio in a micro-batch. With `auto`, rank 0 probes it once per job. A collective call."""
    seconds = context.spec.micro_batch_seconds
    probe_spec = context.spec.memory_probe
    if context.is_rank_zero and probe_spec:
        if read_record(context.store, probe_spec.key, MemoryProbeRecord) is None:
            context.reporter.update_record(activity="probing memory")
            budget_bytes = probe_spec.min_memory_gibibytes * 2**30 * USABLE_FRACTION
            probed_seconds = _probe_max_seconds(context, seconds, budget_bytes)
            context.store.create(probe_spec.key, MemoryProbeRecord(micro_batch_seconds=probed_seconds).to_bytes())
        # Another trial may have created the record first, and all trials must use the same size.
        if stored := read_record(context.store, probe_spec.key, MemoryProbeRecord):
            seconds = stored.micro_batch_seconds
    return context.broadcast_from_rank_zero(seconds)


def estimate_optimizer_bytes(context: TrainingContext, model: SpeechModel) -> float:
    """Return the device memory that training needs in addition to the weights and a pass's activations."""
    settings = context.spec.cluster
    worker_count = settings.min_workers
    copy_count = 1.0  # the accumulated gradients
    if not settings.offload_optimizer:
        # Adam has two moments. ZeRO adds copies of the weights and the gradients, and partitions all four.
        copy_count += 4 / worker_count if settings.get_effective_zero_stage(worker_count) else 2
    parameter_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return _FP32_BYTES * copy_count * parameter_count


def measure_pass_bytes(context: TrainingContext, model: SpeechModel, source: FeatureSource, seconds: float) -> float:
    """Return the GPU memory that the worst-case pass over `seconds` of audio allocates, or infinity if it fails."""
    model.to(context.device)
    torch.cuda.reset_peak_memory_stats(context.device)
    allocated_bytes = torch.cuda.memory_allocated(context.device)
    if not _try_worst_batches(context, model, source, seconds):
        return math.inf
    return torch.cuda.max_memory_allocated(context.device) - allocated_bytes


def _probe_max_seconds(context: TrainingContext, upper_seconds: float, budget_bytes: float) -> float:
    """Shrink the micro-batch from `upper_seconds` until the trial's largest phase fits in `budget_bytes`.

    The result is never below the longest utterance, which may still fit once ZeRO partitions the model.
    """
    recipe = context.spec.recipe
    model = context.build_model(with_encoder=recipe.unfreezes_encoder, weights=None).train()
    prepare_for_training(model, recipe, context.spec.cluster.activation_checkpointing)
    source = context.build_sources(recipe.precision, not recipe.unfreezes_encoder, {"train": []})["train"]
    pass_budget_bytes = budget_bytes - estimate_optimizer_bytes(context, model)

    def is_within_budget(seconds: float) -> bool:
        if context.device.type == "cuda":
            memory_limit = _limit_gpu_memory(pass_budget_bytes, context.device)
        else:
            memory_limit = _limit_saved_tensors(pass_budget_bytes, model)
        with memory_limit:
            return _try_worst_batches(context, model, source, seconds)

    seconds = upper_seconds
    min_seconds = min(upper_seconds, math.ceil(_compute_max_durations(context).max()))
    while seconds > min_seconds and not is_within_budget(seconds):
        seconds = max(min_seconds, int(seconds * _SHRINK_FACTOR))
    return float(seconds)


def _compute_max_durations(context: TrainingContext) -> np.ndarray:
    """Return the seconds of each training utterance at the slowest speed."""
    spec = context.spec
    return context.splits["train"].samples[spec.train_rows] / SAMPLE_RATE / min(spec.recipe.augment.speeds)


def _try_worst_batches(context: TrainingContext, model: SpeechModel, source: FeatureSource, seconds: float) -> bool:
    """Run the batches with the longest utterance, the most audio and the most text. Returns whether all fit."""
    rows = context.spec.train_rows
    durations = _compute_max_durations(context)
    text_lengths = source.split.compute_text_lengths(context.purpose.reference)[rows]
    # For each utterance, the number of its copies that one micro-batch can hold.
    copy_counts = np.clip(seconds // durations, 1, context.spec.recipe.effective_batch or np.inf).astype(int)
    worst_indices = {int(costs.argmax()) for costs in (durations, copy_counts * durations, copy_counts * text_lengths)}
    try:
        for index in worst_indices:
            model.to(context.device)  # inside `try`, since the weights alone may not fit
            _run_repeated_utterance(context, model, source, int(rows[index]), int(copy_counts[index]))
    except Exception as error:
        # cuDNN reports "unable to find an engine" when no convolution algorithm has memory for its workspace.
        if not is_out_of_memory(error) and "unable to find an engine" not in str(error):
            raise
        # Without `exc_info`: a handler that keeps the record would keep the failed pass's tensors alive.
        logger.debug("A micro-batch of %g s does not fit in memory: %s", seconds, str(error))
        return False
    finally:
        model.zero_grad()
    return True


def _run_repeated_utterance(
    context: TrainingContext, model: SpeechModel, source: FeatureSource, row: int, copy_count: int
) -> None:
    """Run a pass over a micro-batch that holds `copy_count` copies of the utterance `row`."""
    recipe = context.spec.recipe
    utterance = source.read([(row, min(recipe.augment.speeds))])
    if isinstance(source, OnTheFlyFeatureSource) and context.device.type == "cpu":
        # One copy is encoded, because on a CPU only the tensors saved for the backward pass are counted.
        inputs = PackedBatch.concatenate([source.load(utterance, context.eager_kernels)] * copy_count)
    else:
        inputs = source.load(PackedBatch.concatenate([utterance] * copy_count), context.eager_kernels)
    masks = build_masks(recipe.augment, [(index,) for index in range(copy_count)])
    batch = Batch(inputs, [source.split.rows[row]] * copy_count, masks, dropout_seed=0, weight=1)
    loss, _ = compute_loss(model, batch, recipe)
    if context.device.type == "cuda":
        loss.backward()
        model.zero_grad()


@contextmanager
def _limit_gpu_memory(budget_bytes: float, device: torch.device) -> Iterator[None]:
    """Make the CUDA allocator raise beyond `budget_bytes`."""
    previous_fraction = torch.cuda.get_per_process_memory_fraction(device)
    fraction = budget_bytes / torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(float(np.clip(fraction, 0, previous_fraction)), device)
    try:
        yield
    finally:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(previous_fraction, device)


@contextmanager
def _limit_saved_tensors(budget_bytes: float, model: SpeechModel) -> Iterator[None]:
    """Raise once the weights and the tensors that autograd saves exceed `budget_bytes`.

    This stands in for an allocator limit on a CPU, where exceeding the memory would cause swapping or a kill.
    """
    weight_bytes = {parameter.data_ptr(): parameter.nbytes for parameter in model.parameters()}
    storage_bytes = dict(weight_bytes)

    def count_saved_tensor(tensor: Tensor) -> Tensor:
        storage_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        if sum(storage_bytes.values()) > budget_bytes:
            raise torch.OutOfMemoryError
        return tensor.detach()

    def reset_count(*_: object) -> None:
        storage_bytes.clear()
        storage_bytes.update(weight_bytes)

    with (
        model.register_forward_pre_hook(reset_count),
        torch.autograd.graph.saved_tensors_hooks(count_saved_tensor, lambda tensor: tensor),
    ):
        yield
