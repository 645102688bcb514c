"""Scores a system on a split, with the same protocol as trials."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from panurge.config.schema.data import Layout, Segmentation
from panurge.data.registry import check_column_mappings, read_corpus
from panurge.data.shards.dataset import PreparedSplit
from panurge.data.types import Corpus, Utterance
from panurge.data.validation import find_trained_rows, get_text_fields
from panurge.evaluation.baselines import System
from panurge.planning.data_preparation import prepare_scored_split
from panurge.results.evaluations import EvaluationResult, Hypothesis
from panurge.results.metrics import get_decoding_passes, score_passes
from panurge_models.inference.bundle import find_lineage_files
from panurge_models.inference.model import PulledModel
from panurge_models.settings import TRANSCRIPTION
from panurge_models.steno.lm_files import read_lm_config
from panurge_models.text.languages import FRENCH, UNDETERMINED, parse_language
from panurge_models.text.normalization import require_language


def evaluate_system(
    system: System,
    corpus_uri: str | Path,
    split: str = "test",
    segmentation: Segmentation | None = None,
    beam_size: int | None = None,
    shuffle_audio: bool = False,
    first: int | None = None,
    columns: Mapping[str, str] | None = None,
    speech_language: str | None = None,
    layout: Layout | None = None,
) -> EvaluationResult:
    """Decode `split` of the corpus with `system`, and score the hypotheses.

    Args:
        segmentation: Defaults to the one that `system` was trained with.
        shuffle_audio: Pair each reference with another utterance's audio. This control measures the score that
            does not depend on the audio.
        first: Score only this many utterances.
        columns: The corpus' column name for each field.
        speech_language: Selects the text normalisation of error rates.
    """
    purpose = system.purpose
    segmentation = segmentation or system.segmentation
    decode_settings = system.get_decode_settings(beam_size)
    corpus = read_corpus(corpus_uri, segmentation, columns, layout)
    check_column_mappings(corpus)
    language = select_reference_language(system, corpus, split, first, speech_language)
    prepared_split = prepare_scored_split(corpus, split, first, purpose.reference)
    references = prepared_split.list_texts(purpose.reference)

    audio_rows = _make_derangement(len(references)) if shuffle_audio else np.arange(len(references))
    passes = get_decoding_passes(decode_settings)
    outputs = system.decode_utterances(
        prepared_split.samples[audio_rows].tolist(),
        lambda index: prepared_split.read_waveform(int(audio_rows[index])),
        list(passes.values()),
    )
    hypotheses_by_pass = dict(zip(passes, zip(*outputs, strict=True), strict=True))
    scores = score_passes(hypotheses_by_pass, references, purpose.metrics, prepared_split.fingerprint, language)
    hypotheses = [
        Hypothesis(
            id=utterance_id, hypothesis=texts[0], reference=reference, greedy=texts[1] if decode_settings.lm else None
        )
        for utterance_id, texts, reference in zip(prepared_split.list_texts("id"), outputs, references, strict=True)
    ]

    utterances = corpus.splits[split]
    lm_excludes_split = None
    if system.lm:
        transcripts = [utterance.transcript for utterance in utterances]
        lm_excludes_split = read_lm_config(Path(system.lm)).is_held_out(transcripts)
    return EvaluationResult(
        **scores.model_dump(),
        system=system.name,
        split=f"{split}-first-{first}" if len(references) < len(utterances) else split,
        segmentation=segmentation,
        about_corpus=corpus.about,
        shuffled_audio=shuffle_audio,
        decode=decode_settings,
        has_lm=bool(system.lm),
        lm_excludes_split=lm_excludes_split,
        hypotheses=hypotheses,
        trained_on_count=_count_trained_rows(system, utterances[:first], prepared_split),
    )


def select_reference_language(
    system: System, corpus: Corpus, split: str, first: int | None, speech_language: str | None
) -> str | None:
    """Return the language that `system` is scored in: `speech_language`, the layout's, or else the model's own.

    Raises InputError if it is unknown and would change an error rate.
    """
    model_language = system.config.output_language if isinstance(system, PulledModel) else UNDETERMINED
    language = corpus.get_language(system.purpose.reference) or parse_language(model_language or "")
    if system.purpose != TRANSCRIPTION:
        return language
    # A model that records no language was trained and scored under French rules, whatever its corpus.
    language = speech_language or (language if model_language else FRENCH)
    transcripts = (utterance.transcript for utterance in corpus.splits.get(split, [])[:first])
    require_language(language, transcripts, "cased", corpus.uri, "--language")
    return language


def _make_derangement(size: int) -> np.ndarray:
    """Return a seeded permutation of `range(size)` that is a single cycle, so no index keeps its position."""
    order = np.random.default_rng(0).permutation(size)
    permutation = np.arange(size)
    permutation[order] = np.roll(order, 1)
    return permutation


def _count_trained_rows(system: System, utterances: list[Utterance], prepared_split: PreparedSplit) -> int | None:
    """Return how many of `utterances` the model's lineage trained on, or None if that cannot be determined."""
    if not isinstance(system, PulledModel):
        return None
    lineage = system.config.lineage
    # The members of an ensemble are seeds of one configuration, so they share a lineage.
    model_directory = system.directory.joinpath(*system.config.members[:1])
    hash_paths = find_lineage_files(model_directory, lineage).values()
    text_fields = get_text_fields(system.purpose.reference)
    trained_rows = {
        row for path in hash_paths for row in find_trained_rows(utterances, prepared_split.index, text_fields, path)
    }
    is_fully_checked = lineage.is_complete and len(hash_paths) == len(lineage.training_sets)
    return len(trained_rows) if trained_rows or is_fully_checked else None
