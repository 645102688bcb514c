"""Sets up one phase of training on its device: model, kernels, micro-batches, CUDA graphs, engine and loader."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist

from panurge.data.shards.input_cache import get_cached_directory
from panurge.storage.hashing import compute_value_digest
from panurge.training.checkpointing.checkpoints import Checkpoint
from panurge.training.context import TrainingContext
from panurge.training.dataloading.batch_sampler import BatchSampler, MicroBatching
from panurge.training.dataloading.cache_policy import select_cached_stages
from panurge.training.dataloading.feature_sources import FeatureSource
from panurge.training.dataloading.loader import UpdateLoader, prefetch_shards
from panurge.training.dataloading.state_cache import CachedStates, ResidentStates
from panurge.training.optim.cuda_graphs import GraphedPass
from panurge.training.optim.engine import Engine
from panurge.training.optim.model_setup import freeze_encoder_parts, prepare_for_training
from panurge.training.profiling.kernel_check import check_kernels, select_check_rows
from panurge.training.profiling.memory_probe import USABLE_FRACTION, estimate_optimizer_bytes, measure_pass_bytes
from panurge_models.model import SpeechModel
from panurge_models.ops.kernels import Kernels, autocast, get_available_bytes, supports_triton
from panurge_models.ops.packed_batch import SequenceLayout

# A shorter phase would not recover the time that compilation and graph capture take.
MIN_COMPILED_UPDATES = 2000
# Larger padded micro-batches are no faster, and have more padding.
_MAX_PADDED_SECONDS = 400
# CUDA graphs need a pass's memory three times: an eager pass's cached blocks, the graph pool, and that pool's growth.
_GRAPH_MEMORY_FACTOR = 3
_COMPILED_CHECK_SECONDS = 200


@dataclass(frozen=True)
class TrainingPhase:
    engine: Engine
    loader: UpdateLoader
    dev_source: FeatureSource


@contextmanager
def open_phase(context: TrainingContext, start: Checkpoint, max_seconds: float) -> Iterator[TrainingPhase]:
    """Build the engine and the loader that continue from `start`, and close them on exit. This is a collective call.

    Args:
        context: The trial.
        start: The checkpoint to restore. Its update number decides whether the encoder is frozen.
        max_seconds: The maximum audio in a micro-batch.
    """
    spec = context.spec
    recipe = spec.recipe
    completed_updates = start.history.update
    is_frozen = completed_updates < recipe.freeze_encoder_updates
    last_update = recipe.freeze_encoder_updates if is_frozen else recipe.max_updates

    cached_stages = select_cached_stages(recipe, spec.encoder, is_frozen, spec.epoch_count / recipe.max_updates)
    sources = context.build_sources(recipe.precision, is_frozen, cached_stages)
    model = context.build_model(with_encoder=not is_frozen, weights=start.weights or None)
    prepare_for_training(model, recipe, spec.cluster.activation_checkpointing)
    kernels = _select_kernels(context, is_frozen)
    batching = _select_micro_batching(context, model, max_seconds)
    train_source, graphs = _accelerate_frozen_phase(context, model, sources["train"], batching, kernels)
    engine = Engine(model, recipe, spec.cluster, context.device, context.timer, graphs)

    split = context.splits["train"]
    sampler = BatchSampler(split.samples, split.shards, spec.train_rows, recipe, spec.seed, batching)
    updates = prefetch_shards(sampler.iterate_updates(completed_updates, last_update), sources)
    prepare_batch = partial(engine.prepare_batch, reads_audio=train_source.reads_audio)
    loader = UpdateLoader(
        updates, train_source, recipe.augment, kernels, context.timer, engine.needs_equal_counts, prepare_batch
    )

    with closing(engine), closing(updates), closing(loader), context.timer.measure("compute"):
        with context.timer.measure("checkpoints"):
            engine.adam_state.restore_state(start.optimizer)
        yield TrainingPhase(engine, loader, sources["dev"])


def check_kernels_once(context: TrainingContext, max_seconds: float) -> None:
    """Run `check_kernels` once per node for each model, GPU type and set of library versions."""
    if context.device.type != "cuda" or context.eager_kernels is Kernels.REFERENCE:
        return
    spec = context.spec
    recipe = spec.recipe
    is_compiled = Kernels.COMPILED in (_select_kernels(context, is_frozen) for is_frozen in (True, False))
    kernels = Kernels.COMPILED if is_compiled else Kernels.FAST

    def run_check(_directory: Path) -> None:
        context.reporter.update_record(activity="checking kernels")
        model = context.build_model(with_encoder=True, weights=None)
        assert model.encoder is not None
        freeze_encoder_parts(model.encoder, recipe)
        if not recipe.unfreezes_encoder:
            model.encoder.requires_grad_(False)
        audio = FeatureSource(context.splits["train"], context.device)
        # The compiler tunes a block for the first size that it sees, and training may reuse that block.
        seconds = min(_COMPILED_CHECK_SECONDS, max_seconds / 4) if is_compiled else 0
        rows = select_check_rows(audio.split.samples, spec.train_rows, seconds)
        check_kernels(model.encoder, model.head, audio, rows, recipe, kernels)

    cache_key = [
        torch.cuda.get_device_name(context.device),
        [version(name) for name in ("panurge", "torch", "transformers")],
        spec.model.model_dump(mode="json"),
        spec.encoder.revision,
        recipe.model_dump(include={"precision", "tune_encoder_layers", "freeze_convolutions"}),
        recipe.unfreezes_encoder,
        kernels.value,
    ]
    # The cache entry is an empty directory, whose existence records that the check passed.
    get_cached_directory(compute_value_digest(cache_key), run_check)


def _is_long_phase(context: TrainingContext, is_frozen: bool) -> bool:
    # This ignores the progress so far, so that a resumed phase uses the same kernels and samples the same dropout.
    recipe = context.spec.recipe
    frozen_count = recipe.freeze_encoder_updates
    update_count = frozen_count if is_frozen else recipe.max_updates - frozen_count
    return update_count >= MIN_COMPILED_UPDATES


def _select_kernels(context: TrainingContext, is_frozen: bool) -> Kernels:
    can_compile = supports_triton(context.device) and context.spec.recipe.precision != "fp32"
    if context.eager_kernels is Kernels.FAST and can_compile and _is_long_phase(context, is_frozen):
        return Kernels.COMPILED
    return context.eager_kernels


def _select_micro_batching(context: TrainingContext, model: SpeechModel, max_seconds: float) -> MicroBatching:
    """Decide how updates are split into micro-batches of at most `max_seconds`, and record the size."""
    spec = context.spec
    seconds = max_seconds
    worker_count = None
    if spec.memory_probe:
        # A configured count is used even after a host is lost, so that dropout stays the same.
        worker_count = spec.cluster.workers if isinstance(spec.cluster.workers, int) else dist.get_world_size()
        if model.pads_batches:
            # Each worker needs at least two micro-batches, or the loads cannot be balanced.
            limit = _MAX_PADDED_SECONDS if worker_count == 1 else spec.update_seconds / (2 * worker_count)
            seconds = min(seconds, _MAX_PADDED_SECONDS, max(1, round(limit)))
        else:
            seconds = min(seconds, max(1, round(2 * spec.update_seconds / worker_count)))
    for incident in context.record.incidents:
        # An out-of-memory incident halves the size, unless it occurred at a size that the job no longer uses.
        if incident.micro_batch_seconds == seconds / 2:
            seconds /= 2
    seconds = context.broadcast_from_rank_zero(float(seconds))
    context.reporter.update_record(micro_batch_seconds=seconds)
    return MicroBatching(seconds, model.pads_batches, worker_count)


def _accelerate_frozen_phase(
    context: TrainingContext, model: SpeechModel, source: FeatureSource, batching: MicroBatching, kernels: Kernels
) -> tuple[FeatureSource, GraphedPass | None]:
    """Use the GPU memory that the head leaves free: first for CUDA graphs, then to keep `source` on the device."""
    if context.device.type != "cuda" or model.encoder is not None or model.head.pads_batches:
        return source, None
    recipe = context.spec.recipe
    settings = context.spec.cluster
    pass_bytes = measure_pass_bytes(context, model.train(), source, batching.max_seconds)
    spare_bytes = USABLE_FRACTION * get_available_bytes(context.device)
    spare_bytes -= estimate_optimizer_bytes(context, model)

    with autocast(context.device, recipe.precision):
        loss = model.head.get_static_loss(SequenceLayout([1], context.device, kernels))
    # A graph cannot capture the hooks that these settings run inside a pass.
    has_hooks = settings.zero_stage > 1 or settings.offload_optimizer or settings.activation_checkpointing
    graphs_fit = _GRAPH_MEMORY_FACTOR * pass_bytes < spare_bytes
    graphs = None
    if loss and not has_hooks and graphs_fit and _is_long_phase(context, is_frozen=True):
        graphs = GraphedPass(model, loss, recipe, context.device, kernels)
        pass_bytes *= _GRAPH_MEMORY_FACTOR
    if isinstance(source, CachedStates) and source.get_size_bytes() < spare_bytes - pass_bytes:
        with context.timer.measure("encoding"):
            source = ResidentStates(source)
    return source, graphs
