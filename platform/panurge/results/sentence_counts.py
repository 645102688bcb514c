"""The sufficient statistics of each metric, by utterance.

A set's score is a function of their sum, so resampling needs no text.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from panurge.results.metrics import GREEDY_PREFIX, SACREBLEU_METRICS, make_sacrebleu_scorer, normalize_for_metric
from panurge.results.records import read_scores
from panurge.results.store_keys import get_scores_prefix
from panurge.results.text_rules import TextRules, parse_text_rules, select_text_rules
from panurge.storage.base import Store, StoreError


def compute_sentence_counts(
    metric: str, hypotheses: Sequence[str], references: Sequence[str], rules: TextRules | None = None
) -> np.ndarray:
    """Return a row for each utterance: sacreBLEU's n-gram counts, or the edit count and the reference's length."""
    metric = metric.removeprefix(GREEDY_PREFIX)
    rules = rules or select_text_rules([metric], references, None)
    if metric in SACREBLEU_METRICS:
        scorer = make_sacrebleu_scorer(metric, rules)
        # sacreBLEU has no public method that returns these for each sentence.
        return np.array(scorer._extract_corpus_statistics(hypotheses, [references]), np.int32)
    import jiwer

    align = jiwer.process_words if metric.endswith("wer") else jiwer.process_characters
    aligned = align(normalize_for_metric(metric, references, rules), normalize_for_metric(metric, hypotheses, rules))
    edit_counts = [_count_edits(chunks) for chunks in aligned.alignments]
    reference_lengths = [len(reference) for reference in aligned.references]
    return np.array([edit_counts, reference_lengths], np.int32).T.copy()


def _count_edits(alignment_chunks: Sequence[Any]) -> int:
    return sum(
        max(chunk.ref_end_idx - chunk.ref_start_idx, chunk.hyp_end_idx - chunk.hyp_start_idx)
        for chunk in alignment_chunks
        if chunk.type != "equal"
    )


def compute_scores_from_counts(metric: str, sums: np.ndarray) -> np.ndarray:
    """Return a score for each row of `sums`. sacreBLEU takes one row at a time, which is too slow for resampling."""
    metric = metric.removeprefix(GREEDY_PREFIX)
    sums = sums.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        if metric == "bleu":
            return _compute_bleu(sums)
        if metric == "chrf":
            return _compute_chrf(sums)
    return 100 * sums[:, 0] / np.maximum(1, sums[:, 1])


def _compute_bleu(sums: np.ndarray) -> np.ndarray:
    """Return BLEU with sacreBLEU's default exponential smoothing."""
    hypothesis_lengths = sums[:, 0]
    reference_lengths = sums[:, 1]
    match_counts = sums[:, 2:6]
    ngram_counts = sums[:, 6:]
    smoothed_counts = np.where(match_counts > 0, match_counts, 0.5 ** np.cumsum(match_counts == 0, axis=1))
    log_precision = np.log(smoothed_counts / ngram_counts).mean(1)
    log_brevity_penalty = np.minimum(0, 1 - reference_lengths / hypothesis_lengths)
    scores = 100 * np.exp(log_precision + log_brevity_penalty)
    return np.where(match_counts.any(1) & ngram_counts.all(1), scores, 0)


def _compute_chrf(sums: np.ndarray) -> np.ndarray:
    """Return chrF with beta = 2, averaged over the n-gram orders that occur in both hypotheses and references."""
    hypothesis_counts = sums[:, 0::3]
    reference_counts = sums[:, 1::3]
    match_counts = sums[:, 2::3]
    is_effective = (hypothesis_counts > 0) & (reference_counts > 0)
    order_counts = is_effective.sum(1)
    precision = np.where(is_effective, match_counts / hypothesis_counts, 0).sum(1) / order_counts
    recall = np.where(is_effective, match_counts / reference_counts, 0).sum(1) / order_counts
    return np.nan_to_num(100 * 5 * precision * recall / (4 * precision + recall))


def compute_jackknife_scores(metric: str, counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the set's score without each cluster in turn. `labels` has the cluster index of each row of `counts`."""
    cluster_sums = np.stack([np.bincount(labels, column) for column in counts.T], axis=1)
    return compute_scores_from_counts(metric, cluster_sums.sum(0) - cluster_sums)


def serialize_counts(
    passes: Mapping[str, Sequence[str]], references: Sequence[str], metrics: Sequence[str], language: str | None = None
) -> bytes:
    """Return a safetensors file of the counts of each metric. `passes` has the hypotheses by score prefix."""
    rules = select_text_rules(metrics, references, language)
    counts = {
        prefix + metric: compute_sentence_counts(metric, hypotheses, references, rules)
        for prefix, hypotheses in passes.items()
        for metric in metrics
    }
    return save(counts)


def read_lines(store: Store, trial_id: str, protocol: str, file_name: str) -> list[str]:
    """Return the lines of a text file that is stored beside a trial's scores."""
    key = f"{get_scores_prefix(trial_id, protocol)}/{file_name}"
    data = store.read(key)
    if data is None:
        raise StoreError(f"{store.uri}/{key} is missing.")
    return data.decode(errors="replace").split("\n")[:-1]


def read_hypotheses(store: Store, trial_id: str, protocol: str, split: str, metric: str) -> list[str]:
    """Return the hypotheses of the decoding pass that `metric` scores."""
    pass_prefix = GREEDY_PREFIX if metric.startswith(GREEDY_PREFIX) else ""
    return read_lines(store, trial_id, protocol, f"{split}.{pass_prefix}hyp")


def read_counts(store: Store, trial_id: str, protocol: str, split: str, metric: str) -> np.ndarray:
    """Return the stored counts of `metric`, or compute them from the texts, which are all that formats 1 and 2 have."""
    key = f"{get_scores_prefix(trial_id, protocol)}/{split}.counts"
    data = store.read(key)
    if data is None:
        references = read_lines(store, trial_id, protocol, f"{split}.ref")
        scores = read_scores(store, trial_id, protocol)
        rules = parse_text_rules(scores.splits[split].signatures.get(metric, "") if scores else "")
        hypotheses = read_hypotheses(store, trial_id, protocol, split, metric)
        return compute_sentence_counts(metric, hypotheses, references, rules)
    try:
        return load(data)[metric]
    except (SafetensorError, KeyError) as error:
        raise StoreError(f"{store.uri}/{key} is damaged. Delete it: it can be recomputed from the texts.") from error
