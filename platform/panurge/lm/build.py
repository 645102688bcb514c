"""Builds a KenLM n-gram model from a stream of paragraphs."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from panurge.lm.decontamination import HeldOutIndex
from panurge.lm.kenlm_tools import PROGRAM_NAMES, find_program, run_program
from panurge.lm.text_sources import split_sentences
from panurge.storage.local import create_directory_atomically
from panurge_models.errors import InputError
from panurge_models.steno import lm_files
from panurge_models.text.languages import FRENCH
from panurge_models.text.normalization import (
    NEUTRAL_NORMALIZER,
    find_language_dependent_text,
    get_normalizer,
    require_language,
)

_NGRAM_ORDER = 4
# 8-bit probabilities and backoffs, and pointers compressed by up to 22 bits.
_QUANTIZATION_OPTIONS = ("-q", "8", "-b", "8", "-a", "22")
_PROGRESS_INTERVAL_SENTENCES = 1_000_000


@dataclass
class BuildStatistics:
    sentence_count: int = 0
    word_count: int = 0
    removed_sentence_count: int = 0
    """The number of sentences that overlapped dev or test. `sentence_count` excludes them."""
    vocabulary_size: int = 0


class _SentenceNormalizer:
    """Normalises the sentences of a paragraph, and tracks whether French rules would have given other words."""

    def __init__(self, language: str | None) -> None:
        self.language = language
        self.differs_from_french = False

    def normalize_paragraph(self, paragraph: str) -> list[str]:
        sentences = split_sentences(paragraph)
        is_undecided = self.language != FRENCH and not self.differs_from_french
        if is_undecided and (sentence := find_language_dependent_text(sentences, "spoken")):
            require_language(self.language, [sentence], "spoken", "the text", "--language")
            self.differs_from_french = True
        return list(filter(None, map(get_normalizer(self.language).spoken, sentences)))


def build_from_paragraphs(
    directory: Path,
    paragraphs: Iterable[str],
    held_out_splits: Sequence[Sequence[str]],
    memory_gibibytes: float,
    prune: bool,
    report_progress: Callable[[str], None],
    language: str | None = None,
) -> BuildStatistics:
    """Write a quantised 4-gram trie to `directory`. Disk use grows with the text, but memory use does not.

    Args:
        held_out_splits: The transcripts of each dev and test split. Sentences that overlap them are removed.
        memory_gibibytes: The size of KenLM's sort buffer.
        prune: Drop the 3-grams and 4-grams that occur once.
        language: Selects the text normalisation. If it is None, a text that depends on it raises InputError.
    """
    lmplz, build_binary = map(find_program, PROGRAM_NAMES)
    if not lmplz or not build_binary:
        raise InputError("KenLM's lmplz and build_binary are not installed. Run `panurge lm setup` once.")
    held_out_texts = list(itertools.chain.from_iterable(held_out_splits))
    require_language(language, held_out_texts, "spoken", "the held-out text", "--language")
    normalizer = _SentenceNormalizer(language)

    # The scratch files are far larger than the model, and /tmp is often small.
    with (
        create_directory_atomically(directory) as staging_directory,
        tempfile.TemporaryDirectory(dir=staging_directory) as scratch,
    ):
        text_path = Path(scratch, "text")
        arpa_path = Path(scratch, "model.arpa")
        normalized_paragraphs = map(normalizer.normalize_paragraph, paragraphs)
        held_out_index = HeldOutIndex(held_out_texts, language)
        statistics = _write_training_text(text_path, normalized_paragraphs, held_out_index, report_progress)
        if normalizer.differs_from_french:
            normalization_path = staging_directory / lm_files.NORMALIZATION_FILE
            normalization_path.write_text(f"{NEUTRAL_NORMALIZER.version}\n", encoding="utf-8")

        report_progress(f"Counting the {_NGRAM_ORDER}-grams of {statistics.sentence_count:,} sentences")
        sort_options = ["-S", f"{round(memory_gibibytes * 1024)}M", "-T", f"{scratch}/"]
        # Without the fallback, lmplz rejects a text that is too small or too regular to estimate discounts from.
        estimation_options = ["-o", str(_NGRAM_ORDER), "--discount_fallback"]
        if prune:
            estimation_options += ["--prune", "0", "0", "1"]
        run_program(lmplz, *sort_options, "--text", text_path, "--arpa", arpa_path, *estimation_options)
        binary_path = staging_directory / lm_files.BINARY_FILE
        run_program(build_binary, *_QUANTIZATION_OPTIONS, *sort_options, "trie", arpa_path, binary_path)

        vocabulary = _read_arpa_vocabulary(arpa_path)
        statistics.vocabulary_size = len(vocabulary)
        unigrams_text = "".join(f"{word}\n" for word in vocabulary)
        (staging_directory / lm_files.UNIGRAMS_FILE).write_text(unigrams_text, encoding="utf-8")
        config = lm_files.LmConfig(held_out=sorted({lm_files.compute_texts_digest(texts) for texts in held_out_splits}))
        (staging_directory / lm_files.CONFIG_FILE).write_bytes(config.to_bytes())
    return statistics


def _write_training_text(
    path: Path, paragraphs: Iterable[list[str]], held_out_index: HeldOutIndex, report_progress: Callable[[str], None]
) -> BuildStatistics:
    """Write the sentences of `paragraphs` that overlap no held-out text to `path`, one on each line."""
    statistics = BuildStatistics()
    with path.open("w", encoding="utf-8") as file:
        for sentences in paragraphs:
            for sentence, is_overlap in zip(sentences, held_out_index.find_overlaps(sentences), strict=True):
                if is_overlap:
                    statistics.removed_sentence_count += 1
                    continue
                file.write(f"{sentence}\n")
                statistics.sentence_count += 1
                statistics.word_count += sentence.count(" ") + 1
                if statistics.sentence_count % _PROGRESS_INTERVAL_SENTENCES == 0:
                    report_progress(f"{statistics.sentence_count:,} sentences read")
    if not statistics.sentence_count:
        raise InputError(
            f"No sentence is left to build from: {statistics.removed_sentence_count} overlap dev or test. "
            "Add more text."
        )
    return statistics


def _read_arpa_vocabulary(arpa_path: Path) -> list[str]:
    """Return the sorted unigrams of an ARPA file, without special tokens such as <s>."""
    with arpa_path.open(encoding="utf-8") as file:
        for line in file:
            if line == "\\1-grams:\n":
                break
        words = [line.split()[1] for line in itertools.takewhile(str.strip, file)]
    return sorted(word for word in words if not word.startswith("<"))
