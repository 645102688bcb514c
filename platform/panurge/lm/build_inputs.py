"""Collects the training text and the held-out transcripts of `panurge lm build`."""

import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.loading import load_job
from panurge.config.schema.data import Layout
from panurge.data.registry import is_corpus, read_corpus
from panurge.data.types import Corpus, reject_held_out_problems
from panurge.data.validation import check_bad_row_fraction
from panurge.lm.build import BuildStatistics, build_from_paragraphs
from panurge.lm.text_sources import list_text_files, read_paragraphs
from panurge.planning.datasets import DatasetBuilder
from panurge.reports.console import progress
from panurge.storage.base import is_s3_uri
from panurge_models.errors import InputError


class _JobCorpora(NamedTuple):
    training: list[Corpus]
    evaluation: list[Corpus]
    languages: set[str]


def build_lm(
    directory: Path,
    sources: Sequence[str | Path],
    held_out: Sequence[str | Path] = (),
    job: Path | None = None,
    overrides: Sequence[str] = (),
    memory_gibibytes: float = 1,
    prune: bool = False,
    language: str | None = None,
    layout: Layout | None = None,
) -> BuildStatistics:
    """Build a language model in `directory`, holding out the dev and test splits of every corpus that is named.

    Args:
        sources: Text files, directories of text files, and corpora. A corpus supplies its training transcripts.
        held_out: Corpora that supply no text.
        job: A job file, whose training corpora are added to `sources` and whose other corpora to `held_out`.
        language: Defaults to the one that the job and the layouts declare, if they agree.
        layout: The layout of the corpora in `sources` and `held_out`.
    """
    corpus_uris = [source for source in sources if is_s3_uri(str(source)) or is_corpus(source, layout)]
    if layout and not corpus_uris and not held_out:
        raise InputError(
            f"--layout {layout} has no effect: no SOURCE is a corpus in that layout, and there is no --held-out. "
            "For a job's corpora, set data.layout."
        )
    text_sources = [Path(source) for source in sources if source not in corpus_uris]
    text_paths = dict.fromkeys(path.resolve() for source in text_sources for path in list_text_files(source))
    training_corpora = [_read_validated_corpus(uri, layout) for uri in corpus_uris]
    held_out_corpora = [_read_validated_corpus(uri, layout) for uri in held_out]
    languages = {
        code for corpus in training_corpora + held_out_corpora for code in corpus.languages.get("transcript", ())
    }
    if job:
        job_corpora = _read_job_corpora(job, overrides)
        training_corpora += job_corpora.training
        held_out_corpora += job_corpora.evaluation
        languages |= job_corpora.languages
    if not training_corpora and not text_paths:
        raise InputError("Name text files or corpora to build from, or a job with --job.")

    held_out_splits = [
        transcripts
        for corpus in _deduplicate_corpora(training_corpora + held_out_corpora)
        for split in ("dev", "test")
        if (transcripts := _list_transcripts(corpus, split))
    ]
    if not any(map(any, held_out_splits)):
        raise InputError(
            "No dev or test transcripts are held out, so test text could leak into the model. Add --held-out CORPUS."
        )
    paragraphs = itertools.chain(
        *(_list_transcripts(corpus, "train") for corpus in _deduplicate_corpora(training_corpora)),
        *map(read_paragraphs, text_paths),
    )
    if not language and len(languages) == 1:
        language = languages.pop()
    return build_from_paragraphs(
        directory, paragraphs, held_out_splits, memory_gibibytes, prune, progress.print, language
    )


def _read_job_corpora(job_path: Path, overrides: Sequence[str]) -> _JobCorpora:
    """Read the corpora of every stage of the job's first configuration."""
    # `decode` is cleared because it may name the language model that is about to be built.
    final_stage = load_job(job_path, [*overrides, "decode=null"]).resolve(read_initial_model_settings).configurations[0]
    datasets = DatasetBuilder()
    corpora = _JobCorpora(training=[], evaluation=[], languages=set())
    for stage in final_stage.chain:
        corpora.training.extend(entry.corpus for entry in datasets.load_training_sets(stage.job.data))
        evaluation_sets = datasets.load_scored_sets(stage.job.data, stage is final_stage)
        corpora.evaluation.extend(entry.corpus for entry in evaluation_sets.values())
    languages = datasets.get_languages([stage.job.data for stage in final_stage.chain], "transcript")
    corpora.languages.update(*languages.values())
    return corpora


def _read_validated_corpus(uri: str | Path, layout: Layout | None) -> Corpus:
    corpus = read_corpus(uri, layout=layout)
    reject_held_out_problems(corpus)
    check_bad_row_fraction(corpus, ())
    return corpus


def _deduplicate_corpora(corpora: list[Corpus]) -> Iterable[Corpus]:
    # One directory read in two layouts has two sets of splits, and both must be held out.
    return {(os.path.realpath(corpus.uri), corpus.layout): corpus for corpus in corpora}.values()


def _list_transcripts(corpus: Corpus, split: str) -> list[str]:
    return [utterance.transcript for utterance in corpus.splits.get(split, [])]
