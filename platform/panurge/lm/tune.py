"""Searches for the decoding weights of an n-gram model, and for the weights of LLM rescoring."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from panurge.results.metrics import compute_scores
from panurge_models.settings import DecodeSettings
from panurge_models.steno.lattice import Lattice
from panurge_models.words import join_words


class LmWeights(NamedTuple):
    """The n-gram model's decoding weights, named as in lm_config.json."""

    alpha: float
    beta: float
    unknown_penalty: float


class RescoringWeights(NamedTuple):
    """The weight of the LLM's score and the bonus for each word, named as in lm_config.json."""

    llm_weight: float
    llm_bonus: float


type Ranking[WeightsT] = list[tuple[WeightsT, list[float]]]
"""Weights with the WER of each dev set, from the lowest mean WER to the highest."""

NO_RESCORING = RescoringWeights(0.0, 0.0)
_INITIAL_GRID = [LmWeights(*point) for point in itertools.product((0.2, 0.4, 0.8), (0.5, 2.0), (1.0, 4.0, 10.0))]
_REFINEMENT_STEP_COUNT = 3
# A tie goes to the earlier point, so the LLM is used only if it lowers the WER.
_RESCORING_GRID = [
    NO_RESCORING,
    *(
        RescoringWeights(*point)
        for point in itertools.product((0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1.2), (0.0, 1.0, 2.0, 4.0))
    ),
]


@dataclass(frozen=True)
class DevEvaluator:
    """Scores decoding weights on lattices that the acoustic model computed once. Lists have one entry per dev set."""

    lattices: list[list[Lattice]]
    references: list[list[str]]
    unit_texts: list[str]
    """The text of each vocabulary unit, for all sets."""
    settings: DecodeSettings
    languages: list[str | None]

    def __call__(self, weights: LmWeights) -> list[float]:
        """Return the WER of each set under beam search with `weights`."""
        from panurge_models.steno.lm_decoder import search_best_path

        settings = self.settings.model_copy(update=weights._asdict())
        return self.score_decoder(lambda lattice: search_best_path(lattice, self.unit_texts, settings))

    def score_decoder(self, find_path: Callable[[Lattice], Lattice]) -> list[float]:
        """Return the WER of each set when `find_path` selects the path through each lattice."""
        return self.compute_word_error_rates(
            [join_words(find_path(lattice).words(self.unit_texts, 1)) for lattice in lattices]
            for lattices in self.lattices
        )

    def compute_word_error_rates(self, hypothesis_sets: Iterable[list[str]]) -> list[float]:
        return [
            compute_scores(hypotheses, references, ["wer"], "", language).scores["wer"]
            for hypotheses, references, language in zip(hypothesis_sets, self.references, self.languages, strict=True)
        ]


def search_weights(
    evaluate_points: Callable[[Sequence[LmWeights]], list[list[float]]], current: LmWeights
) -> Ranking[LmWeights]:
    """Evaluate `current` and a coarse grid, then refine the best point by steps along each axis."""
    error_rates: dict[LmWeights, list[float]] = {}
    points = list(dict.fromkeys([current, *_INITIAL_GRID]))
    for _ in range(1 + _REFINEMENT_STEP_COUNT):
        if not points:
            break
        error_rates.update(zip(points, evaluate_points(points), strict=True))
        best_point, _ = _rank_by_mean(error_rates)[0]
        points = [point for point in _list_neighbors(best_point) if point not in error_rates]
    return _rank_by_mean(error_rates)


def search_rescoring(
    evaluator: DevEvaluator, score_with_llm: Callable[[list[str]], list[float]]
) -> Ranking[RescoringWeights]:
    """Evaluate a grid of rescoring weights. `score_with_llm` is called once for each utterance's n-best list."""
    from panurge_models.steno.lm_decoder import search_n_best
    from panurge_models.steno.rescoring import select_best_candidate

    scored_sets = []
    for lattices in evaluator.lattices:
        candidate_lists = [search_n_best(lattice, evaluator.unit_texts, evaluator.settings) for lattice in lattices]
        scored_sets.append(
            [
                (candidates, score_with_llm([candidate.text for candidate in candidates]))
                for candidates in candidate_lists
            ]
        )

    def evaluate_point(weights: RescoringWeights) -> list[float]:
        return evaluator.compute_word_error_rates(
            [select_best_candidate(candidates, llm_scores, *weights).text for candidates, llm_scores in scored_set]
            for scored_set in scored_sets
        )

    return _rank_by_mean({point: evaluate_point(point) for point in _RESCORING_GRID})


def _rank_by_mean[WeightsT](error_rates: dict[WeightsT, list[float]]) -> Ranking[WeightsT]:
    """Sort by the unweighted mean over dev sets, so that a large set does not dominate."""
    return sorted(error_rates.items(), key=lambda item: statistics.fmean(item[1]))


def _list_neighbors(point: LmWeights) -> list[LmWeights]:
    """Return one step down and one step up along each axis, clamped to the ranges of lm_config.json."""
    return [
        *(point._replace(alpha=min(10, round(point.alpha * factor, 2))) for factor in (2**-0.5, 2**0.5)),
        *(point._replace(beta=max(-20, min(20, point.beta + step))) for step in (-1, 1)),
        *(point._replace(unknown_penalty=min(100, point.unknown_penalty * factor)) for factor in (0.5, 2)),
    ]
