"""Sources of a model's inputs: waveforms, or the output of the frozen part of its encoder."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from panurge.data.shards.dataset import Mix
from panurge.training.dataloading.cache_policy import CachedStage
from panurge_models.audio.io import change_speed
from panurge_models.encoders.base import NO_MASKS, Encoder
from panurge_models.encoders.spec import Precision
from panurge_models.masking import Masks
from panurge_models.ops.kernels import DTYPES, Kernels, autocast
from panurge_models.ops.packed_batch import PackedBatch, pack_waveforms

# A row of a split, and the speed at which it is played.
type RowAtSpeed = tuple[int, float]


@cache
def _get_decoder_pool() -> ThreadPoolExecutor:
    """Return the shared pool of audio decoders. One core decodes audio more slowly than a fast GPU trains on it."""
    return ThreadPoolExecutor(torch.get_num_threads())


class FeatureSource:
    """Provides the waveforms of `split`. Subclasses provide the output of a frozen encoder instead.

    A batch is produced in two steps: `read` runs on the host, in any thread, and `load` on the device.
    """

    reads_audio = True
    """Whether `read` needs the split's audio shards."""

    def __init__(self, split: Mix, device: torch.device) -> None:
        self.split = split
        self.device = device

    def read(self, utterances: Sequence[RowAtSpeed]) -> PackedBatch:
        """Read `utterances` into a batch on the host."""
        waveforms = _get_decoder_pool().map(self._read_waveform, utterances)
        return pack_waveforms(list(waveforms), self.device)

    def load(self, batch: PackedBatch, kernels: Kernels) -> PackedBatch:
        """Convert the result of `read` into the model's input, on the device."""
        return batch.to(self.device, kernels)

    def _read_waveform(self, utterance: RowAtSpeed) -> np.ndarray:
        row, speed = utterance
        return change_speed(self.split.read_waveform(row), speed)


class OnTheFlyFeatureSource(FeatureSource):
    """Runs a frozen encoder up to `stage` on each batch of `source`. `get_encoder` is called at each use."""

    def __init__(
        self,
        source: FeatureSource,
        get_encoder: Callable[[], Encoder],
        precision: Precision,
        stage: CachedStage = "encoder",
    ) -> None:
        super().__init__(source.split, source.device)
        self.source = source
        self.reads_audio = source.reads_audio
        self.get_encoder = get_encoder
        self.precision = precision
        self.stage = stage

    def read(self, utterances: Sequence[RowAtSpeed]) -> PackedBatch:
        return self.source.read(utterances)

    def load(self, batch: PackedBatch, kernels: Kernels, masks: Masks = NO_MASKS) -> PackedBatch:
        encoder = self.get_encoder()
        inputs = self.source.load(batch, kernels)
        with torch.no_grad(), autocast(self.device, self.precision):
            if self.stage == "encoder":
                states = encoder(inputs, masks)
            else:
                states = encoder.encode_frozen_prefix(self.stage, inputs)
        return states.with_values(states.values.to(DTYPES[self.precision]))

    def fuse_states(self, main_states: PackedBatch, waveforms: PackedBatch, kernels: Kernels) -> PackedBatch:
        """Return what `load` would for `waveforms`, reusing the main encoder's `main_states` of them."""
        with autocast(self.device, self.precision):
            return self.get_encoder().fuse_states(
                main_states.to(self.device, kernels), waveforms.to(self.device, kernels)
            )

    def estimate_bytes(self, sample_count: float) -> float:
        """Return the size of the output for `sample_count` audio samples, measured on one frame."""
        frame = self.load(pack_waveforms([np.zeros(1)]), Kernels.REFERENCE).values[0]
        return sample_count / self.get_encoder().spec.hop_samples * frame.nbytes
