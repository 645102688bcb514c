"""The benchmark's corpus, encoders and jobs. All are synthetic, so nothing is downloaded.

Speed does not depend on the weights, which are random. The speech is a language of tones at m-TEDx's lengths, with
five words a second, which a decoder learns in a few thousand updates: its hypotheses then have realistic lengths.
"""

import json
import string
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import transformers
import yaml
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from panurge.config.parsing import flatten_keys, nest_keys
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.encoders.pantagruel import PantagruelEncoder
from panurge_models.encoders.spec import EncoderSpec
from tests.support.corpora import sample_segment_lengths

Keys = dict[str, Any]
_WORD_SAMPLES = SAMPLE_RATE // 5
_PITCH_COUNT = 32
_TRANSCRIPT_WORDS_PER_SECOND = 3
_TEXT_WIDTH = 512


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of wav2vec2-large, Pantagruel Large and Sténo base."""

    utterances: dict[str, int] = field(default_factory=lambda: {"train": 3072, "dev": 64, "test": 512})
    max_seconds: float = 30
    width: int = 1024
    heads: int = 16
    depth: int = 24
    channels: int = 512
    units: int = 30_000
    batches: tuple[int, ...] = (64, 256)
    frozen_updates: int = 3000
    translator: Keys = field(default_factory=dict)
    steno: Keys = field(default_factory=dict)


SIZES = {
    "full": Sizes(),
    "tiny": Sizes(
        utterances={"train": 32, "dev": 4, "test": 4},
        max_seconds=1.5,
        width=32,
        heads=2,
        depth=6,
        channels=8,
        units=400,
        batches=(4, 8),
        frozen_updates=8,
        translator={"model.decoder": {"layers": 1, "heads": 2, "width": 16}},
        steno={"model.reader": {"layers": 1, "heads": 2, "width": 16}, "train.effective_batch_seconds": 6},
    ),
}


def _make_words(count: int, rng: np.random.Generator) -> list[str]:
    letters = rng.choice(list(string.ascii_lowercase), (2 * count, 6))
    return list(dict.fromkeys(map("".join, letters)))[:count]


def _write_corpus(directory: Path, sizes: Sizes, french_words: list[str]) -> None:
    english_words = _make_words(_PITCH_COUNT, np.random.default_rng(1))
    times = np.arange(_WORD_SAMPLES) / SAMPLE_RATE
    # The last pitch ends each utterance.
    tones = 0.3 * np.sin(2 * np.pi * np.geomspace(300, 7000, _PITCH_COUNT + 1)[:, None] * times)
    lengths = iter(
        sample_segment_lengths(sum(sizes.utterances.values())).clip(SAMPLE_RATE, sizes.max_seconds * SAMPLE_RATE)
    )

    def write_utterance(split: str, index: int, sample_count: float) -> str:
        rng = np.random.default_rng([index, *split.encode()])
        pitches = rng.integers(_PITCH_COUNT, size=round(sample_count / _WORD_SAMPLES) - 1)
        audio = np.concatenate([tones[pitches].flatten(), tones[-1, : rng.integers(_WORD_SAMPLES // 2, _WORD_SAMPLES)]])
        soundfile.write(directory / f"{split}-{index}.flac", audio + rng.normal(0, 0.01, len(audio)), SAMPLE_RATE)
        ranks = len(french_words) ** rng.random(round(len(audio) / SAMPLE_RATE * _TRANSCRIPT_WORDS_PER_SECOND))
        transcript = " ".join(french_words[int(rank) - 1] for rank in ranks)  # Zipf's law
        translation = " ".join(english_words[pitch] for pitch in pitches)
        return f"{split}-{index}\t{split}-{index}.flac\t{transcript}\t{translation}\n"

    directory.mkdir(parents=True)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for split, count in sizes.utterances.items():
            lines = [pool.submit(write_utterance, split, index, next(lengths)) for index in range(count)]
            text = "id\taudio\ttranscript\ttranslation\n" + "".join(line.result() for line in lines)
            (directory / f"{split}.tsv").write_text(text)


def _write_wav2vec2(directory: Path, sizes: Sizes) -> None:
    config = transformers.Wav2Vec2Config(
        hidden_size=sizes.width,
        num_hidden_layers=sizes.depth,
        num_attention_heads=sizes.heads,
        intermediate_size=4 * sizes.width,
        conv_dim=[sizes.channels] * 7,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        conv_bias=True,
        layerdrop=0.0,
    )
    transformers.Wav2Vec2Model(config).save_pretrained(directory)


def _write_pantagruel(directory: Path, sizes: Sizes) -> None:
    channels = sizes.channels
    audio = {
        "prenet_depth": sizes.depth // 3,
        "prenet_dropout": 0.1,
        "feature_encoder_spec": f"[({channels}, 10, 5)] + [({channels}, 3, 2)] * 4 + [({channels}, 2, 2)] * 2",
        "num_alibi_heads": sizes.heads,
        **dict.fromkeys(["use_alibi_encoder", "learned_alibi_scale", "learned_alibi_scale_per_head"], True),
    }
    config = {
        "model_type": "pantagruel_uni",
        "embed_dim": sizes.width,
        "num_heads": sizes.heads,
        "depth": sizes.depth - sizes.depth // 3,
        "modalities": {"audio": audio},
    }
    geometry = PantagruelEncoder.geometry(config).model_dump()
    spec = EncoderSpec(
        **geometry, name="", hub_id=None, revision="", config=config, preprocessor={}, layers=[sizes.depth]
    )
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    save_file(PantagruelEncoder(spec, directory).model.state_dict(), directory / "model.safetensors")


def _write_gemma(directory: Path, sizes: Sizes, words: list[str]) -> None:
    config = transformers.Gemma4AudioConfig(
        hidden_size=sizes.width,
        num_hidden_layers=sizes.depth // 2,
        num_attention_heads=sizes.heads // 2,
        subsampling_conv_channels=[128, 32],
    )
    pieces = ["<unk>", "\u2581", *string.ascii_lowercase, *(f"\u2581{word}" for word in words)]
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    directory.mkdir()
    tokenizer.save(str(directory / "tokenizer.json"))
    tensors = transformers.Gemma4AudioModel(config).state_dict()
    weights = {f"audio_tower.{name}": tensor for name, tensor in tensors.items()}
    weights["language_model.embed_tokens.weight"] = torch.randn(len(pieces), _TEXT_WIDTH) * _TEXT_WIDTH**-0.5
    save_file(weights, directory / "model.safetensors")
    fields = {"model_type": "embedding_gemma2", "audio_config": config.to_dict(), "text_config": {}}
    (directory / "config.json").write_text(json.dumps(fields))


def write_workload(directory: Path, sizes: Sizes) -> None:
    """Write the corpus, a small one to compile on, and the three encoders in `directory`, unless an earlier run has."""
    marker = directory / "workload-complete"
    if marker.exists():
        return
    words = _make_words(sizes.units, np.random.default_rng(0))
    small = replace(sizes, utterances={split: max(2, count // 12) for split, count in sizes.utterances.items()})
    directory.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        tasks = [
            pool.submit(_write_corpus, directory / "corpus", sizes, words),
            pool.submit(_write_corpus, directory / "small-corpus", small, words),
            pool.submit(_write_wav2vec2, directory / "wav2vec2", sizes),
            pool.submit(_write_pantagruel, directory / "pantagruel", sizes),
            pool.submit(_write_gemma, directory / "gemma", sizes, words),
        ]
        for task in tasks:
            task.result()
    marker.touch()


@dataclass(frozen=True)
class Case:
    keys: Keys
    update_count: int
    """How many of the job's updates are run."""


def get_cases(sizes: Sizes) -> dict[str, Case]:
    """Return the jobs to time. Each is long enough to be compiled."""
    unfrozen = {"train.max_updates": 100_000, "train.freeze_encoder_updates": 0}
    translator = {"model.kind": "translator", "model.encoder": "./wav2vec2", "train.effective_batch": sizes.batches[0]}
    translator |= sizes.translator
    update_count = sizes.utterances["train"] // sizes.batches[0]
    cases = {}
    for batch in sizes.batches:
        count = max(update_count // 2, sizes.utterances["train"] // batch)
        cases[f"batch-{batch}"] = Case(translator | unfrozen | {"train.effective_batch": batch}, count)
    # A baseline of 0.8.0 runs Pantagruel's own code, which needs this key.
    pantagruel = {"model.encoder": "./pantagruel", "model.trust_remote_code": True}
    cases["pantagruel"] = Case(translator | unfrozen | pantagruel, update_count)
    steno = {"model.kind": "steno", "model.encoder": "./gemma", "model.vocabulary": sizes.units}
    cases["steno"] = Case(steno | unfrozen | {"train.effective_batch_seconds": 1000} | sizes.steno, update_count // 2)
    frozen = {"train.freeze_encoder_updates": "always", "train.max_updates": sizes.frozen_updates}
    frozen |= {"train.learning_rate": 7e-4, "train.schedule": "cosine", "train.augment.time_mask": 0.02}
    cases["frozen"] = Case(translator | frozen, sizes.frozen_updates)
    return cases


def write_job(directory: Path, name: str, keys: Keys, seed: int) -> Path:
    """Write a job that is evaluated only at its end. Each run needs a `seed` of its own, to be a new trial."""
    common_keys = {
        "name": name,
        "storage": "runs",
        "data.corpus": "corpus",
        "data.keep": ["overlap"],
        "sweep.seeds": [seed],
    }
    common_keys |= {"train.eval_every_updates": 10**6, "train.checkpoint_every_updates": 10**6}
    path = directory / f"{name}.yaml"
    path.write_text(yaml.dump(nest_keys(dict(flatten_keys(common_keys | keys)))))
    return path
