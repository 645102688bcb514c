"""Saves checkpoints asynchronously: the state is copied to the host, then uploaded while training continues."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from panurge.results.history import History
from panurge.results.store_keys import get_curves_key
from panurge.training.checkpointing.checkpoints import Checkpoint
from panurge.training.context import TrainingContext
from panurge.training.divergence import select_retained_updates
from panurge.training.optim.engine import Engine
from panurge_models.model import select_encoder_weights


class AsyncCheckpointSaver:
    """Keeps at most one upload in flight, on rank 0.

    Attributes:
        wait_seconds: The time for which training has been blocked by saving or loading checkpoints.
    """

    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.wait_seconds = 0.0
        self._recipe = context.spec.recipe
        self._last_save_time = time.monotonic()
        self._executor = ThreadPoolExecutor(1)
        self._upload: Future[None] | None = None

    def save_checkpoint(self, engine: Engine, history: History) -> None:
        """Gather the weights and the optimizer state, and start their upload. This is a collective call."""
        with self.measure_wait():
            self._finish_upload()  # otherwise two checkpoints would be in host memory
            weights = engine.gather_weights()
            optimizer_state = engine.adam_state.gather_state()
            if self.context.is_rank_zero:
                # A checkpoint is self-contained, so it includes inherited weights that this trial does not train.
                weights = select_encoder_weights(self.context.inherited_weights) | weights
                checkpoint = Checkpoint(history.model_copy(deep=True), weights, optimizer_state)
                self._upload = self._executor.submit(self._write_and_prune, checkpoint)

    def flush(self) -> None:
        """Block all ranks until the upload in flight is complete. This is a collective call."""
        with self.measure_wait():
            self._finish_upload()
            self.context.wait_for_all_ranks()

    def is_timed_save_due(self) -> bool:
        """Return whether `train.checkpoint_every_minutes` has elapsed.

        It is False during an upload, so a timed checkpoint never makes training wait for the previous one.
        """
        if self._upload and self._upload.done():
            self._finish_upload()
        if self._upload:
            return False
        return time.monotonic() > self._last_save_time + 60 * self._recipe.checkpoint_every_minutes

    @contextmanager
    def measure_wait(self) -> Iterator[None]:
        """Add the block's duration to `wait_seconds`, and restart the interval of timed checkpoints."""
        start_time = time.monotonic()
        with self.context.timer.measure("checkpoints"):
            yield
        self._last_save_time = time.monotonic()
        self.wait_seconds += self._last_save_time - start_time

    def _finish_upload(self) -> None:
        """Wait for the upload in flight, and raise its error if it failed."""
        upload = self._upload
        self._upload = None
        if upload:
            upload.result()

    def _write_and_prune(self, checkpoint: Checkpoint) -> None:
        """Write `checkpoint`, and only then delete the older ones that are no longer needed."""
        checkpoints = self.context.checkpoints
        lease = self.context.reporter.lease
        history = checkpoint.history
        checkpoints.save_checkpoint(checkpoint, lease)

        earlier_updates = [update for update in checkpoints.list_complete_updates() if update < history.update]
        retained = select_retained_updates(self._recipe, history, max(earlier_updates, default=None))
        checkpoints.prune_checkpoints(lambda update: update in retained, lease)
        self.context.store.write(get_curves_key(checkpoints.trial_id), history.to_bytes())
