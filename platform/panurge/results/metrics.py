"""Metrics: sacreBLEU's BLEU and chrF against raw references, and jiwer's error rates on normalized text."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from panurge.results.schemas import SplitScores
from panurge.results.text_rules import TextRules, select_text_rules
from panurge_models.errors import InputError
from panurge_models.settings import GREEDY, DecodeSettings

# Marks the scores without a language model, which are stored beside the scores with one.
GREEDY_PREFIX = "greedy_"
SACREBLEU_METRICS = ("bleu", "chrf")
_BASE_METRIC_NAMES = {
    "bleu": "BLEU",
    "chrf": "chrF",
    "wer": "WER",
    "cer": "CER",
    "cased_wer": "cased WER",
    "cased_cer": "cased CER",
}
METRIC_NAMES = _BASE_METRIC_NAMES | {
    GREEDY_PREFIX + metric: f"greedy {name}" for metric, name in _BASE_METRIC_NAMES.items()
}


def get_metric_sign(metric: str) -> int:
    """Return 1 if a higher `metric` is better, and -1 if a lower one is."""
    return -1 if metric.endswith(("wer", "cer")) else 1


def make_ranking_key(scores: Mapping[str, float], primary_metric: str) -> tuple[float, ...]:
    """Return a sort key in which higher is better. The other metrics break ties, as at a BLEU of 0 or a WER of 100."""
    return tuple(get_metric_sign(metric) * scores[metric] for metric in (primary_metric, *scores))


def compute_scores(
    hypotheses: Sequence[str],
    references: Sequence[str],
    metrics: Sequence[str],
    fingerprint: str,
    language: str | None = None,
) -> SplitScores:
    """Score `hypotheses` with each of `metrics`.

    Args:
        hypotheses: One output for each utterance.
        references: One reference for each utterance.
        metrics: Keys of `METRIC_NAMES`, without `GREEDY_PREFIX`.
        fingerprint: Identifies the scored set. It is copied into the result.
        language: The language of `references`, if known. It selects the tokenizer and the normalizer.
    """
    if len(hypotheses) != len(references):
        raise ValueError(f"{len(hypotheses)} hypotheses for {len(references)} references")
    rules = select_text_rules(metrics, references, language)
    scores = {}
    signatures = {}
    for metric in metrics:
        compute = _compute_sacrebleu_score if metric in SACREBLEU_METRICS else _compute_error_rate
        scores[metric], signatures[metric] = compute(metric, hypotheses, references, rules)
    return SplitScores(utterances=len(references), fingerprint=fingerprint, scores=scores, signatures=signatures)


def get_decoding_passes(settings: DecodeSettings) -> dict[str, DecodeSettings]:
    """Return the settings of each decoding pass, by the prefix of its scores' names."""
    return {"": settings, GREEDY_PREFIX: GREEDY} if settings.lm else {"": settings}


def score_passes(
    passes: Mapping[str, Sequence[str]],
    references: Sequence[str],
    metrics: Sequence[str],
    fingerprint: str,
    language: str | None = None,
) -> SplitScores:
    """Call `compute_scores` on the hypotheses of each of `passes`, and merge the results under the passes' prefixes."""
    merged = SplitScores(utterances=len(references), fingerprint=fingerprint, scores={}, signatures={})
    for prefix, hypotheses in passes.items():
        result = compute_scores(hypotheses, references, metrics, fingerprint, language)
        merged.scores |= {prefix + metric: score for metric, score in result.scores.items()}
        merged.signatures |= {prefix + metric: signature for metric, signature in result.signatures.items()}
    return merged


def make_sacrebleu_scorer(metric: str, rules: TextRules) -> Any:
    from sacrebleu.metrics import BLEU, CHRF

    # `force` only silences a warning about tokenized input.
    return BLEU(force=True, tokenize=rules.tokenizer) if metric == "bleu" else CHRF()


def _compute_sacrebleu_score(
    metric: str, hypotheses: Sequence[str], references: Sequence[str], rules: TextRules
) -> tuple[float, str]:
    """Return the corpus-level score and its signature."""
    scorer = make_sacrebleu_scorer(metric, rules)
    score = scorer.corpus_score(hypotheses, [references]).score
    return score, str(scorer.get_signature())


def normalize_for_metric(metric: str, lines: Sequence[str], rules: TextRules) -> list[str]:
    normalize = rules.normalizer.cased if metric.startswith("cased") else rules.normalizer.spoken
    return [normalize(line) for line in lines]


def _compute_error_rate(
    metric: str, hypotheses: Sequence[str], references: Sequence[str], rules: TextRules
) -> tuple[float, str]:
    """Return all edits as a percentage of all reference words, or characters including spaces, and the signature."""
    import jiwer

    references = normalize_for_metric(metric, references, rules)
    hypotheses = normalize_for_metric(metric, hypotheses, rules)
    if not any(references):
        raise InputError(f"Cannot compute {METRIC_NAMES[metric]}: the references hold no words.")
    rate = jiwer.wer(references, hypotheses) if metric.endswith("wer") else jiwer.cer(references, hypotheses)
    text_form = "cased" if metric.startswith("cased") else "spoken"
    return 100 * rate, f"text:{text_form}|{rules.describe_normalization()}|jiwer:{version('jiwer')}"


def serialize_hypothesis_files(
    split: str, ids: Sequence[str], passes: Mapping[str, Sequence[str]], references: Sequence[str]
) -> dict[str, bytes]:
    """Return text files by name, each with one line for each utterance, as the sacrebleu command reads them."""
    lines_by_suffix = {"ids": ids, "ref": references}
    lines_by_suffix |= {f"{prefix}hyp": hypotheses for prefix, hypotheses in passes.items()}
    return {
        f"{split}.{suffix}": "".join(f"{line}\n" for line in lines).encode()
        for suffix, lines in lines_by_suffix.items()
    }
