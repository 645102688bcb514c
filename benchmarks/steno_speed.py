"""Times Sténo's decoding against the libraries that it builds on. The two sides alternate, and medians are reported.

greedy: `transcribe`, from a file of the joined test clips to its words, against transformers' audio tower, which gets
        the same blocks as precomputed features, in batches of similar length. Both run in fp32.
lm:     from each test clip's logits to its text at a beam size of 128, against pyctcdecode's `build_ctcdecoder` and
        `decode` with the same model, weights and pruning. MODEL must include its language model.
"""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import panurge_models
from benchmarks.commands import make_parser
from benchmarks.long_audio import write_joined_clips
from panurge.data.registry import read_corpus
from panurge.data.shards.dataset import PreparedSplit
from panurge.planning.data_preparation import prepare_scored_split
from panurge.results.metrics import compute_scores
from panurge_models.audio.batching import group_by_length
from panurge_models.audio.chunking import split_into_blocks
from panurge_models.audio.io import SAMPLE_RATE, stream_audio
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.pretrained.hub import download_snapshot
from panurge_models.steno import lm_files
from panurge_models.steno.lattice import MIN_LOG_PROBABILITY, Lattice, select_likely_units
from panurge_models.words import join_words

BLOCK_SECONDS = 30
TOWER_BATCH_SECONDS = 120.0
BEAM_SIZE = 128


class Timing(NamedTuple):
    median_seconds: float
    output: Any


def time_alternately(systems: dict[str, Callable[[], Any]], round_count: int) -> dict[str, Timing]:
    """Run each of `systems` once per round, and print all durations."""
    durations = defaultdict(list)
    outputs = {}
    for _ in range(round_count):
        for name, run_system in systems.items():
            start_time = time.perf_counter()
            outputs[name] = run_system()
            durations[name].append(time.perf_counter() - start_time)
    for name in systems:
        print(f"{name}: {', '.join(f'{seconds:.2f}' for seconds in durations[name])} s")
    return {name: Timing(statistics.median(durations[name]), outputs[name]) for name in systems}


def load_transformers_tower(spec: EncoderSpec, device: torch.device) -> Any:
    from transformers import AutoConfig, Gemma4AudioModel, logging

    logging.set_verbosity_error()  # it would list the unused tensors of the text model
    directory = download_snapshot(spec.name, spec.revision)
    tower = Gemma4AudioModel.from_pretrained(
        directory,
        config=AutoConfig.from_pretrained(directory).audio_config,
        key_mapping={r"^audio_tower\.": ""},
        dtype=torch.float32,
        use_kernels=False,
    )
    return tower.to(device).eval()


def extract_feature_batches(path: Path, device: torch.device) -> list[Any]:
    """Return the tower's inputs for the blocks that `transcribe` splits the recording at `path` into."""
    from transformers import Gemma4AudioFeatureExtractor

    blocks = [block.samples for block in split_into_blocks(stream_audio(path), BLOCK_SECONDS)]
    batches = group_by_length([len(block) / SAMPLE_RATE for block in blocks], TOWER_BATCH_SECONDS)
    extractor = Gemma4AudioFeatureExtractor()
    return [extractor([blocks[index] for index in batch], return_tensors="pt").to(device) for batch in batches]


@torch.inference_mode()
def time_greedy_decoding(model_directory: str, split: PreparedSplit) -> None:
    model = panurge_models.load(model_directory, lm=False)
    tower = load_transformers_tower(model.config.encoder, model.device)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "joined.flac")
        audio_seconds = write_joined_clips(split, path)[-1].end_seconds
        batches = extract_feature_batches(path, model.device)

        def run_tower() -> list[float]:
            # `item` waits for the device.
            return [tower(batch["input_features"], batch["input_features_mask"])[0].sum().item() for batch in batches]

        def run_steno() -> Any:
            return model.transcribe(path, block_seconds=BLOCK_SECONDS, return_words=True, precision="fp32")

        timings = time_alternately({"tower": run_tower, "Sténo": run_steno}, round_count=3)
    parameter_count = sum(parameter.numel() for parameter in model.head.parameters())
    steno_seconds = timings["Sténo"].median_seconds
    print(
        f"{audio_seconds:.0f} s of audio on {model.device}, a reader and head of {parameter_count:,} parameters: "
        f"{steno_seconds / timings['tower'].median_seconds:.2f} x the tower's time, "
        f"{audio_seconds / steno_seconds:.1f} x real time"
    )


def time_lm_decoding(model_directory: str, split: PreparedSplit) -> None:
    from pyctcdecode import build_ctcdecoder

    from panurge_models.steno.lm_decoder import search_best_path

    model = panurge_models.load(model_directory, lm=True)
    head = model.head
    texts = head.units.texts
    settings = model.get_decode_settings(BEAM_SIZE)

    def compute_logits(states: torch.Tensor, frames: SequenceLayout) -> list[np.ndarray]:
        outputs = head.compute_outputs(states, frames).split()
        return [F.linear(hidden, head.head.weight, head.head.bias).cpu().numpy() for hidden in outputs]

    def decode_with_panurge(logits: np.ndarray) -> str:
        columns = select_likely_units(torch.from_numpy(logits), MIN_LOG_PROBABILITY)
        lattice = Lattice(*(column.numpy() for column in columns))
        return join_words(search_best_path(lattice, texts, settings).words(texts, head.outputs_per_second))

    clip_logits = model.map_states(split.samples.tolist(), split.read_waveform, compute_logits)
    torch.set_num_threads(1)  # pyctcdecode uses one
    files = lm_files.get_ngram_files(Path(model.settings.lm))
    library_decoder = build_ctcdecoder(
        ["", *head.units.symbols[1:]],
        str(files[lm_files.BINARY_FILE]),
        files[lm_files.UNIGRAMS_FILE].read_text().split(),
        alpha=settings.alpha,
        beta=settings.beta,
        unk_score_offset=-settings.unknown_penalty,
    )
    systems = {
        "pyctcdecode": lambda: [library_decoder.decode(logits, beam_width=BEAM_SIZE) for logits in clip_logits],
        "Panurge": lambda: [decode_with_panurge(logits) for logits in clip_logits],
    }
    timings = time_alternately(systems, round_count=15)
    for name, timing in timings.items():
        scores = compute_scores(timing.output, split.list_texts("transcript"), ["wer", "cased_wer"], "", "fr").scores
        print(f"{name}: WER {scores['wer']:.1f}, cased WER {scores['cased_wer']:.1f}")
    speedup = timings["pyctcdecode"].median_seconds / timings["Panurge"].median_seconds
    audio_seconds = split.samples.sum() / SAMPLE_RATE
    print(f"{audio_seconds:.0f} s of audio, {len(texts):,} units: Panurge is {speedup:.1f} x as fast")


def main() -> None:
    modes = {"greedy": time_greedy_decoding, "lm": time_lm_decoding}
    parser = make_parser(__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("corpus", metavar="CORPUS", type=Path)
    arguments = parser.parse_args()
    split = prepare_scored_split(read_corpus(arguments.corpus), "test", None, "transcript")
    modes[arguments.mode](arguments.model, split)


if __name__ == "__main__":
    main()
