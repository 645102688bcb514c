"""Exports a job's curves as TensorBoard event files, with one run for each trial."""

import io
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from panurge.reports.charts import compute_block_means
from panurge.results.history import History, read_intact_curves
from panurge.results.records import read_intact_trials
from panurge.results.schemas import ConfigurationRecord, JobRecord, TrialRecord
from panurge.results.training_counts import TrainingCounts
from panurge.storage.base import Store

# TensorBoard keeps no more points of a curve.
_MAX_POINTS = 1000
# With the seed and the trial id, a directory name must fit in 255 bytes.
_MAX_LABEL_BYTES = 150


def generate_event_files(store: Store, job: JobRecord) -> Iterator[tuple[str, bytes]]:
    """Yield the path and the contents of each trial's event file. A path stays the same as the job progresses."""
    records, _ = read_intact_trials(store, job.last_run_trial_ids)
    for configuration in job.configurations + job.stages:
        for trial_id in configuration.trials:
            # Configurations can share a trial, which is exported once.
            record = records.pop(trial_id, None)
            if record and (history := read_intact_curves(store, trial_id)):
                path = f"{job.name}/{_format_run_name(configuration, record)}/events.out.tfevents.panurge"
                yield path, _serialize_events(_collect_scalars(history, record))


def _format_run_name(configuration: ConfigurationRecord, trial: TrialRecord) -> str:
    label = configuration.label if configuration.settings else ""
    safe_label = re.sub(r"[^\w.=,-]+", "_", label.replace(" ", ","))
    short_label = safe_label.encode()[:_MAX_LABEL_BYTES].decode(errors="ignore")
    return f"{short_label},seed={trial.seed},{trial.id}".lstrip(",.")


def _collect_scalars(history: History, trial: TrialRecord) -> dict[int, dict[str, float]]:
    """Return the values by update and by tag."""
    scalars: dict[int, dict[str, float]] = defaultdict(dict)
    counts = TrainingCounts.model_validate(trial.data)
    for reason, count in counts.left_out.items():
        scalars[0][f"data/left out, {reason}"] = count
    scalars[0]["data/training_utterances"] = counts.training_utterances
    for tag, values in (("train/loss", history.losses), ("train/gradient_norm", history.gradient_norms)):
        for update, value in compute_block_means(values, _MAX_POINTS):
            scalars[update][tag] = value
    for evaluation in history.evaluations:
        for metric, score in evaluation.scores.items():
            scalars[evaluation.update][f"dev/greedy_{metric}"] = score
    for intervention in history.interventions:
        scalars[intervention.update][f"guard/{intervention.kind}"] = 1
    return scalars


def _serialize_events(scalars: Mapping[int, Mapping[str, float]]) -> bytes:
    output = io.BytesIO()
    writer = RecordWriter(output)
    wall_time = time.time()
    writer.write(Event(wall_time=wall_time, file_version="brain.Event:2").SerializeToString())
    for update in sorted(scalars):
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars[update].items()])
        writer.write(Event(wall_time=wall_time, step=update, summary=summary).SerializeToString())
    return output.getvalue()
