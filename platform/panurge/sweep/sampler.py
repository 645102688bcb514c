"""Samples the configurations of a random or Optuna search. Points from earlier runs are restored from the store."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping

from panurge.artifacts.selection import read_initial_model_settings
from panurge.cluster.searcher import suggest_points
from panurge.config.loading import LoadedJob
from panurge.config.search_space import SearchPoint
from panurge.planning.planner import Candidate, Planner
from panurge.results.schemas import SearchRecord
from panurge_models.errors import InputError

logger = logging.getLogger(__name__)

# Attempts for each requested sample. Optuna may keep suggesting points that were tried, so random search takes over.
_MAX_OPTUNA_ATTEMPTS = 5
_MAX_RANDOM_ATTEMPTS = 100


class ConfigurationSampler:
    """Yields distinct, valid candidates, and appends their points to `record`."""

    def __init__(self, loaded: LoadedJob, planner: Planner, record: SearchRecord) -> None:
        self.job_file = loaded.file
        self.planner = planner
        self.record = record
        self.first_rejection: str | None = None
        """Why the first invalid point was skipped."""
        self._points: dict[Candidate, SearchPoint] = {}
        self._tried_points: list[SearchPoint] = []

    def restore_candidates(self, max_count: int) -> list[Candidate]:
        """Return the candidates that earlier runs sampled."""
        return list(itertools.islice(self._iterate_candidates(self.record.draws), max_count))

    def sample_candidates(self, count: int, objectives: Mapping[Candidate, float]) -> list[Candidate]:
        """Return `count` new candidates, or fewer if the space is exhausted.

        `objectives` are the results that Optuna learns from, where higher is better. Without any, sampling is random.
        """
        axes = self.job_file.axes
        seed = len(self.record.draws)
        history = [(self._points[candidate], objective) for candidate, objective in objectives.items()]
        optuna_points = (
            itertools.islice(suggest_points(axes, history, seed), count * _MAX_OPTUNA_ATTEMPTS) if history else ()
        )
        random_points = itertools.islice(suggest_points(axes, [], seed), count * _MAX_RANDOM_ATTEMPTS)
        points = itertools.chain(optuna_points, random_points)
        candidates = list(itertools.islice(self._iterate_candidates(points), count))
        if not self._points:
            raise InputError(f"None of the points sampled from sweep.space can be trained. {self.first_rejection}")
        self.record.draws += [self._points[candidate] for candidate in candidates]
        return candidates

    def _iterate_candidates(self, points: Iterable[SearchPoint]) -> Iterator[Candidate]:
        """Yield a candidate for each of `points` that is valid and differs from all earlier ones."""
        for point in points:
            if point in self._tried_points:
                continue
            self._tried_points.append(point)
            try:
                candidate = self.planner.make_candidate(
                    self.job_file.build_configuration(point, read_initial_model_settings)
                )
            except InputError as error:
                logger.debug("Skipping the invalid search point %s", point, exc_info=True)
                self.first_rejection = self.first_rejection or str(error)
                continue
            if all(candidate.identity != other.identity for other in self._points):
                self._points[candidate] = point
                yield candidate
