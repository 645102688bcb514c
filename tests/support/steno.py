"""A tiny EmbeddingGemma 2 with its text embeddings, and small Sténo heads, jobs and lattices."""

import copy
import json
import shutil
import string
from types import SimpleNamespace
from typing import NamedTuple

import jiwer
import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from panurge.artifacts.export import export_model
from panurge.artifacts.selection import select_trial
from panurge_models.encoders.loading import describe_encoder
from panurge_models.model import build_head
from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.steno.lattice import Lattice
from panurge_models.steno.settings import StenoSettings
from panurge_models.steno.vocabulary import UnitVocabulary
from panurge_models.text import french
from tests.support.trials import LocalJob

TEXT_WIDTH = 12
TOWER_CONFIG = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "output_proj_dims": 8}
TRANSCRIPTS = ["Bonjour, Paris vient.", "un deux deux", "l\u2019été à côté du marché", "facture factures 2"]
_TOKENIZER_TEXT = " un deux trois quatre cinq six Bonjour, Paris vient. facture factures l'été à côté du marché ## ###"
SMALL_STENO_KEYS = {
    # None removes a key of the default test job, which is a translator.
    "decode.beam_size": None,
    "model.decoder.layers": None,
    "model.decoder.heads": None,
    "model.decoder.width": None,
    "model.kind": "steno",
    "model.units": "characters",
    "model.reader": {"layers": 1, "heads": 2, "width": 16, "text_width": TEXT_WIDTH},
}


def _train_gemma_tokenizer():
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    trainer = trainers.BpeTrainer(
        initial_alphabet=[*string.ascii_letters, *string.punctuation],
        special_tokens=[f"<0x{byte:02X}>" for byte in range(256)],
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TOKENIZER_TEXT], trainer)
    return tokenizer


def write_gemma(directory, **config_overrides):
    """Write a random EmbeddingGemma 2 checkpoint in `directory`, and return its audio tower."""
    torch.manual_seed(0)
    config = transformers.Gemma4AudioConfig(
        **TOWER_CONFIG | config_overrides, subsampling_conv_channels=[128, 4], initializer_range=0.1
    )
    tower = transformers.Gemma4AudioModel(config).eval()
    tokenizer = _train_gemma_tokenizer()
    directory.mkdir(parents=True)
    # In Gemma, the byte pieces are ordinary pieces and not added tokens.
    (directory / "tokenizer.json").write_text(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    weights = {f"audio_tower.{name}": tensor for name, tensor in tower.state_dict().items()}
    weights["language_model.embed_tokens.weight"] = F.normalize(torch.randn(tokenizer.get_vocab_size(), TEXT_WIDTH))
    save_file(weights, directory / "model.safetensors")
    fields = {"model_type": "embedding_gemma2", "audio_config": config.to_dict(), "text_config": {}}
    (directory / "config.json").write_text(json.dumps(fields))
    return tower


def create_hub_snapshot(monkeypatch, cache_directory, hub_id):
    """Set up an offline Hub cache for `hub_id`, and return the snapshot's path, which the caller creates and fills."""
    repository = cache_directory / f"models--{hub_id.replace('/', '--')}"
    commit = "a" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository / "snapshots" / commit


def make_transcript_texts(transcripts):
    return [SimpleNamespace(transcript=transcript) for transcript in transcripts]


def build_small_steno(gemma_directory, reader=(), **model_keys):
    """Return a random Sténo head in eval mode, with units learned from TRANSCRIPTS."""
    reader = {"layers": 2, "heads": 2, "width": 16, "text_width": TEXT_WIDTH} | dict(reader)
    settings = StenoSettings(kind="steno", encoder="any", reader=reader, **model_keys)
    spec = describe_encoder("gemma", gemma_directory, None, "", "all")
    files = UnitVocabulary.learn(settings, make_transcript_texts(TRANSCRIPTS), spec, gemma_directory)
    return build_head(settings, spec, files).eval()


def make_tower_states(*frame_counts):
    """Return random packed states of the tiny tower, and their layout."""
    shape = sum(frame_counts), TOWER_CONFIG["num_hidden_layers"] + 1, TOWER_CONFIG["hidden_size"]
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)), SequenceLayout(frame_counts)


def make_steno_job(directory, corpus, settings=()):
    return LocalJob(directory, corpus, copy.deepcopy(SMALL_STENO_KEYS) | dict(settings))


def copy_trained_job(trained_job, directory, corpus):
    """Return a job with the job file of `trained_job`, on a copy of its store that a test may change."""
    job = make_steno_job(directory, corpus, {"storage": shutil.copytree(trained_job.storage, directory / "runs")})
    job.path.write_text(trained_job.path.read_text())
    return job


def pull_model(job, directory, standalone=False, **selection):
    """Export the trial of `job` that `selection` picks, by default the best, and return `directory`."""
    export_model(job.store, select_trial(job.store, job.name, **selection), directory, standalone)
    return directory


def make_lattice(texts, *frames):
    """Build a lattice over the units `texts`. Each of `frames` is one unit's text, or maps several to probabilities."""
    entries = []
    for index, frame in enumerate(frames):
        probabilities = frame if isinstance(frame, dict) else {frame: 0.999}
        entries += [(index, texts.index(text), np.log(probability)) for text, probability in probabilities.items()]
    return Lattice(*map(np.array, zip(*entries, strict=True)))


class AlignedWord(NamedTuple):
    """The times of a transcribed word, and of the clip whose reference contains it."""

    start: float
    end: float
    clip_start: float
    clip_end: float


def align_words_to_clips(words, clips):
    """Return an `AlignedWord` for each of `words` that aligns with a reference word.

    `clips` holds (start, end, transcript) for each clip of the recording.
    """
    hypothesis = [(token, word) for word in words for token in french.normalize_spoken(word["word"]).split()]
    reference = [(token, (start, end)) for start, end, text in clips for token in french.normalize_spoken(text).split()]
    hypothesis_text = " ".join(token for token, _ in hypothesis)
    reference_text = " ".join(token for token, _ in reference)
    (chunks,) = jiwer.process_words(reference_text, hypothesis_text).alignments
    aligned_words = []
    for chunk in chunks:
        if chunk.type in ("equal", "substitute"):
            chunk_hypothesis = hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
            chunk_reference = reference[chunk.ref_start_idx : chunk.ref_end_idx]
            for (_, word), (_, clip_times) in zip(chunk_hypothesis, chunk_reference, strict=True):
                aligned_words.append(AlignedWord(word["start"], word["end"], *clip_times))
    return aligned_words
