"""Encodes and decodes a set of utterances in batches sized for the device. Training and pulled models share it."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from panurge_models.audio.batching import group_by_length, group_by_total_duration
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.model import SpeechModel
from panurge_models.ops.kernels import Kernels, get_available_bytes, restrict_cudnn
from panurge_models.ops.packed_batch import PackedBatch

logger = logging.getLogger(__name__)

_CPU_BATCH_SECONDS = 120.0
_PADDED_GPU_BATCH_SECONDS = 400.0
_MAX_GPU_BATCH_SECONDS = 8000.0
# The states and attention caches of a second of audio, for the default decoder at beam 5 in fp32, with a margin.
_BYTES_PER_AUDIO_SECOND = 8 << 20


def get_encoding_batch_seconds(device: torch.device) -> float:
    """Return the seconds of audio in one pass of an encoder without gradients. Larger passes are no faster."""
    return 400.0 if device.type == "cuda" else 30.0


def get_decoding_batch_seconds(model: SpeechModel, device: torch.device, kernels: Kernels = Kernels.FAST) -> float:
    """Return the seconds of audio in one search. On a GPU, a packed search grows with the free memory."""
    if device.type != "cuda":
        return _CPU_BATCH_SECONDS
    if _is_search_padded(model, device, kernels):
        return _PADDED_GPU_BATCH_SECONDS
    seconds = get_available_bytes(device) / _BYTES_PER_AUDIO_SECOND
    return float(np.clip(seconds, _CPU_BATCH_SECONDS, _MAX_GPU_BATCH_SECONDS))


def _is_search_padded(model: SpeechModel, device: torch.device, kernels: Kernels) -> bool:
    is_reference = device.type != "cuda" or kernels is Kernels.REFERENCE
    return is_reference or model.pads_batches


def run_splitting_on_oom[Result](function: Callable[[Any], list[Result]], batch: Any) -> list[Result]:
    """Return `function(batch)`. If the GPU runs out of memory, process_batch each half of `batch` in the same way."""
    try:
        return function(batch)
    except torch.OutOfMemoryError as error:
        if len(batch) == 1:
            raise
        # A log record with `exc_info` could keep the traceback alive, so only the message is logged.
        logger.debug("Splitting a batch of %d after running out of memory: %s", len(batch), str(error))
    # Outside the handler, whose traceback keeps the failed call's tensors alive.
    middle = len(batch) // 2
    return run_splitting_on_oom(function, batch[:middle]) + run_splitting_on_oom(function, batch[middle:])


def map_utterances[Result](
    model: SpeechModel,
    sample_counts: np.ndarray,
    encode: Callable[[np.ndarray], PackedBatch],
    decode: Callable[[Tensor, Any], list[Result]],
    device: torch.device,
    kernels: Kernels = Kernels.FAST,
) -> list[Result]:
    """Return a result for each utterance, whose lengths are `sample_counts`.

    `encode` maps utterance indices to their states on `device`. `decode` takes states and frames as the head does.
    """
    if not len(sample_counts):
        return []
    seconds = sample_counts / SAMPLE_RATE

    def process_batch(batch: np.ndarray) -> list[Result]:
        # `batch` is already sorted by length, so the groups keep its order.
        groups = group_by_total_duration(seconds[batch], get_encoding_batch_seconds(device))
        states = PackedBatch.concatenate([encode(batch[group]) for group in groups])
        head_inputs = model.head.convert_states(states)
        del states  # a padded head has its own copy
        return decode(*head_inputs)

    make_batches = group_by_length if _is_search_padded(model, device, kernels) else group_by_total_duration
    results: dict[int, Result] = {}
    with restrict_cudnn():
        for batch in make_batches(seconds, get_decoding_batch_seconds(model, device, kernels)):
            results.update(zip(batch.tolist(), run_splitting_on_oom(process_batch, batch), strict=True))
    return [results[index] for index in range(len(sample_counts))]
