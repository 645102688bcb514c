"""Times beam search from waveforms to lines: a pulled translator, and transformers' `generate` on the same weights.

usage: python -m benchmarks.speed.generate WORKLOAD MODEL

It reads its data, prints "ready", and loads MODEL once it reads a line.
"""

import json
import logging
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import sacrebleu
import torch

import panurge_models
from benchmarks.speed.peer_model import DEVICE, PeerTranslator, load_peer_encoder, read_split
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.ops.kernels import DTYPES

logger = logging.getLogger(__name__)

Split = tuple[list[np.ndarray], list[str]]
_BEAM_SIZE = 5
_GENERATE_BATCH_SIZES = (64, 256)


def _time_system(decode: Callable[[list[np.ndarray]], list[str]], dev: Split, test: Split) -> dict[str, Any]:
    decode(dev[0])  # to warm up
    waveforms, references = test
    start_time = time.perf_counter()
    lines = decode(waveforms)
    return {
        "audio_seconds_per_second": sum(map(len, waveforms)) / SAMPLE_RATE / (time.perf_counter() - start_time),
        "bleu": sacrebleu.corpus_bleu(lines, [references]).score,
    }


@torch.inference_mode()
def time_decoding(encoder: Any, model_directory: Path, dev: Split, test: Split) -> dict[str, Any]:
    model = panurge_models.load(model_directory)
    precision = model.resolve_precision(None)
    search = partial(model.head.decode, passes=[model.get_decode_settings(_BEAM_SIZE)])

    def decode(waveforms: list[np.ndarray]) -> list[str]:
        return [
            line for (line,) in model.map_states(list(map(len, waveforms)), waveforms.__getitem__, search, precision)
        ]

    results = {
        "panurge": _time_system(decode, dev, test),
        # As users call it: it also looks for silences, and times the words.
        "translate": _time_system(partial(model.translate, beam_size=_BEAM_SIZE, block_seconds=31), dev, test),
    }
    peer = PeerTranslator(encoder, model.head).to(DEVICE, DTYPES[precision]).eval()

    def generate(waveforms: list[np.ndarray], batch_size: int) -> list[str]:
        order = np.argsort([-len(waveform) for waveform in waveforms])
        lines = {}
        for batch in np.split(order, range(batch_size, len(order), batch_size)):
            max_frame_count = model.config.encoder.frames(len(waveforms[batch[0]]))
            (max_tokens,) = model.head.compute_token_limits(np.array([max_frame_count]))
            tokens = peer.generate([waveforms[index] for index in batch], _BEAM_SIZE, max_tokens)
            lines.update(zip(batch, map(model.head.vocabulary.pieces.decode, tokens), strict=True))
        return [lines[index] for index in range(len(waveforms))]

    for size in _GENERATE_BATCH_SIZES:
        try:
            results[f"generate-{size}"] = _time_system(partial(generate, batch_size=size), dev, test)
        except torch.OutOfMemoryError:
            logger.debug("generate ran out of memory at batch size %d", size, exc_info=True)
            break
    return results


def main() -> None:
    workload = Path(sys.argv[1])
    dev = read_split(workload / "corpus", "dev")
    test = read_split(workload / "corpus", "test")
    encoder = load_peer_encoder(workload)
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps(time_decoding(encoder, Path(sys.argv[2]), dev, test)))


if __name__ == "__main__":
    main()
