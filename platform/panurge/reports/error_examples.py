"""Selects utterances to show: the leader's worst, and those that differ most from the next configuration's."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from panurge.results.metrics import GREEDY_PREFIX, METRIC_NAMES, get_metric_sign
from panurge.results.ranking import ConfigurationRow, Report
from panurge.results.sentence_counts import compute_scores_from_counts, read_counts, read_hypotheses, read_lines
from panurge.results.verdict import find_incomparability_reason
from panurge.storage.base import Store

_MAX_EXAMPLES = 10


@dataclass(frozen=True)
class ScoredHypothesis:
    rank: int
    """The rank of the configuration that produced it."""
    score: float
    words: list[tuple[str, bool]]
    """Each word, and whether it aligns with the reference."""


@dataclass(frozen=True)
class Example:
    id: str
    reference: str
    hypotheses: list[ScoredHypothesis]


@dataclass(frozen=True)
class ErrorExamples:
    metric_name: str
    worst: list[Example]
    most_changed: list[Example]


@dataclass(frozen=True)
class _SystemOutputs:
    """The hypothesis and the score of each utterance, from the best trial of the configuration at `rank`."""

    rank: int
    hypotheses: list[str]
    scores: np.ndarray

    def get_scored_hypothesis(self, index: int, reference: str) -> ScoredHypothesis:
        return ScoredHypothesis(self.rank, self.scores[index], _align_words(self.hypotheses[index], reference))


def select_error_examples(store: Store, report: Report) -> ErrorExamples | None:
    """Return examples from the verdict's set, or None if no trial has finished."""
    split = report.verdict_set
    leader = report.configurations[0]
    if not leader.best_trial:
        return None
    metric = _select_sentence_metric(report)
    ids = read_lines(store, leader.best_trial.id, leader.protocol, f"{split}.ids")
    references = read_lines(store, leader.best_trial.id, leader.protocol, f"{split}.ref")
    # Without this weight, the shortest utterances would fill the lists.
    length_weights = np.sqrt([len(reference) for reference in references])

    def select_top(priorities: np.ndarray, systems: Sequence[_SystemOutputs]) -> list[Example]:
        weights = priorities * length_weights
        examples = []
        for index in np.argsort(-weights, kind="stable")[:_MAX_EXAMPLES]:
            if weights[index] > 1e-9:
                hypotheses = [system.get_scored_hypothesis(index, references[index]) for system in systems]
                examples.append(Example(ids[index], references[index], hypotheses))
        return examples

    best = _read_outputs(store, leader, split, metric)
    errors = 100 - best.scores if get_metric_sign(metric) > 0 else best.scores
    most_changed = []
    if runner_up := _find_runner_up(report, metric):
        second = _read_outputs(store, runner_up, split, metric)
        most_changed = select_top(abs(best.scores - second.scores), [best, second])
    return ErrorExamples(METRIC_NAMES[metric], select_top(errors, [best]), most_changed)


def _select_sentence_metric(report: Report) -> str:
    """Return a character-level metric, since BLEU and WER are too coarse for one sentence."""
    scores = report.configurations[0].scores[report.verdict_set]
    metric = "chrf" if "chrf" in scores else "cer"
    if report.verdict_metric.startswith(GREEDY_PREFIX) and GREEDY_PREFIX + metric in scores:
        return GREEDY_PREFIX + metric
    return metric


def _find_runner_up(report: Report, metric: str) -> ConfigurationRow | None:
    """Return the best configuration that can be compared with the leader."""
    split = report.verdict_set
    leader, *others = report.configurations
    for row in others:
        has_score = row.best_trial is not None and metric in row.scores[split]
        if has_score and not find_incomparability_reason(leader, row, split, metric):
            return row
    return None


def _read_outputs(store: Store, row: ConfigurationRow, split: str, metric: str) -> _SystemOutputs:
    assert row.best_trial
    hypotheses = read_hypotheses(store, row.best_trial.id, row.protocol, split, metric)
    counts = read_counts(store, row.best_trial.id, row.protocol, split, metric)
    return _SystemOutputs(row.rank, hypotheses, compute_scores_from_counts(metric, counts))


def _align_words(hypothesis: str, reference: str) -> list[tuple[str, bool]]:
    """Return each word of `hypothesis`, and whether it aligns with `reference` but for case and punctuation."""
    matcher = difflib.SequenceMatcher(None, _normalize_words(hypothesis), _normalize_words(reference), autojunk=False)
    aligned_indices = {block.a + offset for block in matcher.get_matching_blocks() for offset in range(block.size)}
    return [(word, index in aligned_indices) for index, word in enumerate(hypothesis.split())]


def _normalize_words(text: str) -> list[str]:
    return [word.strip(".,;:!?").casefold() for word in text.split()]
