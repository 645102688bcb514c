"""Times a few micro-batches of a training phase on one device, for a cost estimate. Nothing is written to the store."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from panurge.config.recipe import Recipe
from panurge.data.shards.dataset import Mix, PreparedSplit
from panurge.storage import open_store
from panurge.storage.cache_eviction import has_spare_capacity
from panurge.training.dataloading.batch_sampler import BatchItem, BatchSampler, MicroBatch, MicroBatching
from panurge.training.dataloading.cache_policy import CachedStage
from panurge.training.dataloading.feature_sources import FeatureSource, OnTheFlyFeatureSource
from panurge.training.dataloading.loader import compute_loss, load_batch, read_batch
from panurge.training.devices import configure_cudnn, get_device_name, synchronize_device
from panurge.training.failures import is_out_of_memory
from panurge.training.model_factory import ModelFactory
from panurge.training.optim.model_setup import freeze_encoder_parts, prepare_for_training
from panurge.training.profiling.kernel_check import check_kernels, select_check_rows
from panurge_models.encoders.base import Encoder
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.errors import InputError
from panurge_models.model import SpeechModel
from panurge_models.ops.kernels import Kernels
from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.pretrained.references import Pretrained
from panurge_models.settings import ModelSettings

logger = logging.getLogger(__name__)

# During warm-up, the micro-batch grows from this size by this factor.
_INITIAL_BATCH_SECONDS = 6.0
_BATCH_GROWTH_FACTOR = 3
# Growth stops once the time budget would hold fewer passes than this.
_MIN_PASSES_IN_BUDGET = 6
_MAX_TIMED_BATCHES = 8
_REPEAT_COUNT = 3
# A GPU is idle if this fraction of its memory is free.
_IDLE_MEMORY_FRACTION = 0.9


class TimingUnavailableError(InputError):
    """No device can run the timing passes. The message is a clause that gives the reason."""


@dataclass(frozen=True)
class PhaseSpec:
    """One phase of a trial, with the encoder either frozen or unfrozen."""

    storage_uri: str
    model: ModelSettings
    encoder: EncoderSpec
    parts: dict[str, Pretrained]
    local_directories: tuple[Path, dict[str, Path]] | None
    """The encoder's directory and those of `parts`, if the machine that runs the timing has them."""
    vocabulary: dict[str, bytes]
    recipe: Recipe
    is_frozen: bool
    cached_stages: list[CachedStage]
    """The stages that training may cache, in order of preference."""
    train_fingerprints: list[str]
    train_rows: np.ndarray
    micro_batch_seconds: float
    activation_checkpointing: bool
    kernels: Kernels


@dataclass(frozen=True)
class PhaseTiming:
    """The cost of a phase, in seconds of one device."""

    device_name: str
    cached_stage: CachedStage | None
    caching_seconds_per_audio_second: float
    """Per second of audio, paid once to fill the cache."""
    training_seconds_per_audio_second: float
    """Per second of audio, paid in each epoch."""
    optimizer_step_seconds: float
    """Per update."""


class _BatchTiming(NamedTuple):
    audio_seconds: float
    caching_seconds: float
    training_seconds: float

    @property
    def elapsed_seconds(self) -> float:
        return self.caching_seconds + self.training_seconds


def time_phases(
    phases: Sequence[PhaseSpec], thread_count: int, uses_gpu: bool, budget_seconds: float
) -> list[PhaseTiming]:
    """Time each of `phases` for about `budget_seconds`.

    Raises:
        TimingUnavailableError: No GPU is idle, or a model does not fit on one device.
    """
    torch.set_num_threads(thread_count)
    device = _find_idle_gpu() if uses_gpu else torch.device("cpu")
    if device is None:
        raise TimingUnavailableError("no GPU is idle")
    try:
        return [_StepProfiler(phase, device).measure_timing(budget_seconds) for phase in phases]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise TimingUnavailableError("the model does not fit one device without ZeRO") from error


def _find_idle_gpu() -> torch.device | None:
    """Return a GPU that no trial is using. On a busy one, timing could make a trial run out of memory."""
    for index in range(torch.cuda.device_count()):
        free_bytes, total_bytes = torch.cuda.mem_get_info(index)
        if free_bytes > _IDLE_MEMORY_FRACTION * total_bytes:
            return torch.device("cuda", index)
    return None


class _StepProfiler:
    """Runs passes over the utterances of a phase's first update, without DeepSpeed or a process group."""

    def __init__(self, phase: PhaseSpec, device: torch.device) -> None:
        configure_cudnn()
        self.phase = phase
        self.device = device
        recipe = phase.recipe
        store = open_store(phase.storage_uri)
        split = Mix([PreparedSplit(store, fingerprint) for fingerprint in phase.train_fingerprints])
        self.audio = FeatureSource(split, device)

        factory = ModelFactory(
            phase.model, phase.encoder, phase.parts, phase.vocabulary, store, phase.local_directories
        )
        encoder = factory.load_encoder().to(device)
        head = factory.build_head()
        if device.type == "cuda" and phase.kernels is not Kernels.REFERENCE:
            if phase.is_frozen:
                encoder.requires_grad_(False)
            freeze_encoder_parts(encoder, recipe)
            rows = select_check_rows(split.samples, phase.train_rows)
            check_kernels(encoder, head, self.audio, rows, recipe, phase.kernels)
        self.model = SpeechModel(phase.encoder, None if phase.is_frozen else encoder, head)
        prepare_for_training(self.model, recipe, phase.activation_checkpointing)
        self.model.to(device).train()

        # The frozen work that training would do once, and the source that it would then use in each epoch.
        self.cached_source = self._find_cacheable_source(encoder)
        self.epoch_source = self.audio
        has_encoder_output = self.cached_source is not None and self.cached_source.stage == "encoder"
        if phase.is_frozen and not has_encoder_output:
            self.epoch_source = OnTheFlyFeatureSource(self.audio, lambda: encoder, recipe.precision)

        sampler = BatchSampler(split.samples, split.shards, phase.train_rows, recipe, 0, MicroBatching(math.inf))
        first_update = next(sampler.iterate_updates(0, 1))
        self.items = [item for batch in first_update.micro_batches for item in batch.items]

    def measure_timing(self, budget_seconds: float) -> PhaseTiming:
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        adam = torch.optim.AdamW(parameters, lr=0, fused=True)
        batch_seconds = self._warm_up(budget_seconds / _MIN_PASSES_IN_BUDGET, adam)
        batches = self._split_update(batch_seconds)[:_MAX_TIMED_BATCHES]

        # A pause in one measurement would be multiplied by the whole job, so each batch is repeated if time allows.
        timings_by_batch = defaultdict[int, list[_BatchTiming]](list)
        elapsed_seconds = 0.0
        for index in list(range(len(batches))) * _REPEAT_COUNT:
            timing = self._time_batch(batches[index])
            timings_by_batch[index].append(timing)
            elapsed_seconds += timing.elapsed_seconds
            if elapsed_seconds > budget_seconds:
                break
        medians = [np.quantile(timings, 0.5, axis=0, method="lower") for timings in timings_by_batch.values()]
        total = _BatchTiming(*np.sum(medians, axis=0).tolist())
        return PhaseTiming(
            device_name=get_device_name(self.device),
            cached_stage=self.cached_source.stage if self.cached_source else None,
            caching_seconds_per_audio_second=total.caching_seconds / total.audio_seconds,
            training_seconds_per_audio_second=total.training_seconds / total.audio_seconds,
            optimizer_step_seconds=median(self._time_call(adam.step)[1] for _ in range(_REPEAT_COUNT)),
        )

    def _find_cacheable_source(self, encoder: Encoder) -> OnTheFlyFeatureSource | None:
        """Return a source for the first of the phase's stages whose output would fit in the node's cache."""
        recipe = self.phase.recipe
        sample_count = sum(int(self.audio.split.samples.sum()) / speed for speed in recipe.augment.speeds)
        for stage in self.phase.cached_stages:
            source = OnTheFlyFeatureSource(self.audio, lambda: encoder, recipe.precision, stage)
            if has_spare_capacity(source.estimate_bytes(sample_count)):
                return source
        return None

    def _warm_up(self, max_pass_seconds: float, adam: torch.optim.Optimizer) -> float:
        """Run growing micro-batches, and return the size to time, in seconds of audio.

        That is the job's own size, unless a pass runs out of memory or takes over `max_pass_seconds` before it.
        """
        max_batch_seconds = self.phase.micro_batch_seconds
        batch_seconds = min(_INITIAL_BATCH_SECONDS, max_batch_seconds)
        fitting_seconds = None
        while True:
            try:
                timing = self._time_batch(self._split_update(batch_seconds)[0])
            except torch.OutOfMemoryError:
                if fitting_seconds is None:
                    raise
                logger.debug("A micro-batch of %g s does not fit, so %g s is timed", batch_seconds, fitting_seconds)
                return fitting_seconds
            adam.step()  # this allocates Adam's state, which must fit too
            # The first pass includes one-time initialization, so its duration is ignored.
            is_too_slow = fitting_seconds is not None and timing.elapsed_seconds > max_pass_seconds
            if batch_seconds == max_batch_seconds or is_too_slow:
                return batch_seconds
            fitting_seconds = batch_seconds
            batch_seconds = min(max_batch_seconds, _BATCH_GROWTH_FACTOR * batch_seconds)

    def _split_update(self, batch_seconds: float) -> list[list[BatchItem]]:
        """Split the update into micro-batches, ordered from its middle outward so that the first few are typical."""
        batching = MicroBatching(batch_seconds, self.model.pads_batches, worker_count=1)
        (batch_indices,) = batching.split_updates([np.array([item.seconds for item in self.items])])
        batches = [[self.items[index] for index in indices] for indices in batch_indices]
        durations = np.array([sum(item.seconds for item in items) for items in batches])
        midpoints = durations.cumsum() - durations / 2
        return [batches[index] for index in np.argsort(abs(midpoints - durations.sum() / 2))]

    def _time_batch(self, items: list[BatchItem]) -> _BatchTiming:
        recipe = self.phase.recipe
        kernels = self.phase.kernels
        micro_batch = MicroBatch(items, mask_seeds=[(item.row,) for item in items], dropout_seed=0)
        batch = read_batch(self.audio, recipe.augment, micro_batch)

        def compute_cached_inputs() -> PackedBatch:
            return self.cached_source.load(batch.inputs, kernels) if self.cached_source else batch.inputs

        inputs, caching_seconds = self._time_call(compute_cached_inputs)

        def run_forward_backward() -> None:
            loaded = load_batch(self.epoch_source, recipe.augment, replace(batch, inputs=inputs), kernels)
            loss, _ = compute_loss(self.model, loaded, recipe)
            loss.backward()

        _, training_seconds = self._time_call(run_forward_backward)
        return _BatchTiming(micro_batch.seconds, caching_seconds, training_seconds)

    def _time_call[Result](self, function: Callable[[], Result]) -> tuple[Result, float]:
        """Return the result of `function` and its duration in seconds, including the kernels that it launches."""
        synchronize_device(self.device)
        start_time = time.perf_counter()
        result = function()
        synchronize_device(self.device)
        return result, time.perf_counter() - start_time
