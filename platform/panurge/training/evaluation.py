"""Distributed decoding: dev evaluation during training, and the final scores."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from panurge.data.shards.input_cache import fetch_input
from panurge.results.degeneration import compute_degeneration_rates
from panurge.results.history import DevEvaluation, DevProbeResult, History
from panurge.results.metrics import (
    compute_scores,
    get_decoding_passes,
    make_ranking_key,
    score_passes,
    serialize_hypothesis_files,
)
from panurge.results.schemas import Intervention, ScoresRecord, SplitScores
from panurge.results.sentence_counts import serialize_counts
from panurge.results.store_keys import get_scores_prefix
from panurge.training.checkpointing.checkpoints import DAMAGED_CHECKPOINT_ERRORS, Checkpoint, load_model_weights
from panurge.training.context import TrainingContext
from panurge.training.dataloading.feature_sources import FeatureSource
from panurge.training.devices import all_gather_objects
from panurge.training.divergence import DEV_PROBE_UTTERANCE_COUNT
from panurge.training.optim.engine import Engine
from panurge_models.encoders.spec import Precision
from panurge_models.inference.batched import map_utterances
from panurge_models.model import SpeechModel
from panurge_models.ops.kernels import Kernels, autocast
from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.settings import GREEDY, DecodeSettings

logger = logging.getLogger(__name__)

# The hypotheses of each decoding pass, by the pass's name.
type _Hypotheses = dict[str, list[str]]


@torch.no_grad()
def decode_split(
    model: SpeechModel,
    source: FeatureSource,
    passes: dict[str, DecodeSettings],
    precision: Precision,
    kernels: Kernels,
    rows: np.ndarray | None = None,
    before_batch: Callable[[], None] = lambda: None,
) -> _Hypotheses:
    """Decode `rows` of the split, or all of it, once for each of `passes`. This is a collective call.

    The ranks divide the rows among themselves, and each receives all hypotheses in the order of `rows`.
    `before_batch` is called before each batch is encoded, and may raise to abort.
    """
    model.eval()
    if rows is None:
        rows = np.arange(len(source.split.rows))
    rows_by_length = rows[np.argsort(source.split.samples[rows], kind="stable")]
    local_rows = rows_by_length[dist.get_rank() :: dist.get_world_size()]

    def encode_batch(indices: np.ndarray) -> PackedBatch:
        before_batch()
        inputs = source.read([(row, 1.0) for row in local_rows[indices]])
        return model.encode(source.load(inputs, kernels))

    decode_batch = partial(model.head.decode, passes=list(passes.values()))
    sample_counts = source.split.samples[local_rows]
    with autocast(source.device, precision):
        local_texts = map_utterances(model, sample_counts, encode_batch, decode_batch, source.device, kernels)

    texts_by_row: dict[int, list[str]] = {}
    for rank_texts in all_gather_objects(dict(zip(local_rows.tolist(), local_texts, strict=True))):
        texts_by_row.update(rank_texts)
    return {name: [texts_by_row[row][index] for row in rows.tolist()] for index, name in enumerate(passes)}


def decode_greedily(
    context: TrainingContext, model: SpeechModel, source: FeatureSource, rows: np.ndarray | None = None
) -> list[str]:
    """Decode `rows` of the split, or all of it, as checkpoints are compared: greedily, in the training precision."""
    return decode_split(model, source, {"": GREEDY}, context.spec.recipe.precision, context.eager_kernels, rows)[""]


def score_dev_hypotheses(context: TrainingContext, update: int, hypotheses: list[str]) -> DevEvaluation:
    """Score `hypotheses`, which cover all of dev."""
    dev = context.splits["dev"]
    references = dev.list_texts(context.purpose.reference)
    language = context.spec.languages.get("dev")
    scores = compute_scores(hypotheses, references, context.purpose.metrics, dev.fingerprint, language).scores
    return DevEvaluation(
        update=update, scores=scores, degenerate=compute_degeneration_rates(hypotheses, references).is_degenerate
    )


def evaluate_dev(
    context: TrainingContext, engine: Engine, dev_source: FeatureSource, history: History, is_full_evaluation: bool
) -> None:
    """Append a dev probe to `history` and, if `is_full_evaluation`, the scores of all of dev. A collective call."""
    with context.timer.measure("evaluation"):
        model = engine.model
        if engine.zero_stage == 3:
            # Sharded weights need all ranks in lockstep, but each rank decodes for a different number of steps.
            model = context.build_validation_model(model.encoder is not None, engine.gather_weights())

        references = dev_source.split.list_texts(context.purpose.reference)
        probe_rows = _select_probe_rows(references)
        if is_full_evaluation:
            hypotheses = decode_greedily(context, model, dev_source)
            history.evaluations.append(score_dev_hypotheses(context, history.update, hypotheses))
            probe_hypotheses = [hypotheses[row] for row in probe_rows]
        else:
            probe_hypotheses = decode_greedily(context, model, dev_source, probe_rows)
        probe_references = [references[row] for row in probe_rows]
        history.looks.append(_score_probe(context, history.update, probe_hypotheses, probe_references))


def _select_probe_rows(references: Sequence[str]) -> np.ndarray:
    """Return evenly spaced rows among those whose reference has a letter or a digit."""
    scorable_rows = np.flatnonzero([any(map(str.isalnum, reference)) for reference in references])
    indices = np.linspace(0, len(scorable_rows) - 1, DEV_PROBE_UTTERANCE_COUNT).astype(int)
    return scorable_rows[np.unique(indices)]


def _score_probe(context: TrainingContext, update: int, hypotheses: list[str], references: list[str]) -> DevProbeResult:
    metric = context.purpose.metrics[1]  # the character-level metric: chrF or CER
    scores = compute_scores(hypotheses, references, [metric], "", context.spec.languages.get("dev")).scores
    signed_score = make_ranking_key(scores, metric)[0]  # negated for an error rate
    probe_score = signed_score if metric == "chrf" else max(0, 100 + signed_score)
    return DevProbeResult(update=update, skill=probe_score, flaws=compute_degeneration_rates(hypotheses, references))


def score_model(context: TrainingContext) -> None:
    """Decode dev and the test sets under each pending protocol, and write the scores. This is a collective call.

    It runs in fp32, so that `panurge evaluate` reproduces the scores from the pulled model.
    """
    if context.record.averaged_updates:
        weights = load_model_weights(context.store, context.record)
    else:
        weights = _load_best_valid_checkpoint(context).weights
    is_unfrozen = context.record.model_update > context.spec.recipe.freeze_encoder_updates
    split_names = [name for name in context.splits if name != "train"]
    sources = context.build_scoring_sources("fp32", is_unfrozen, split_names)
    context.reporter.update_record(activity="scoring")
    model = context.build_model(is_unfrozen, weights).to(context.device)

    for protocol_id, settings in context.spec.protocols.items():
        hypotheses_by_split = _decode_scored_splits(context, model, sources, settings)
        if context.is_rank_zero:
            _write_scores(context, protocol_id, settings, hypotheses_by_split)


def _decode_scored_splits(
    context: TrainingContext, model: SpeechModel, sources: dict[str, FeatureSource], settings: DecodeSettings
) -> dict[str, _Hypotheses]:
    if settings.lm:
        # The protocol names its language model by digest, and the decoder needs a local directory.
        settings = settings.model_copy(update={"lm": str(fetch_input(context.store, settings.lm))})
    passes = get_decoding_passes(settings)
    # Several test sets may be subsets of one split, which is decoded once.
    by_fingerprint: dict[str, _Hypotheses] = {}
    for source in sources.values():
        if source.split.fingerprint not in by_fingerprint:
            by_fingerprint[source.split.fingerprint] = decode_split(
                model,
                source,
                passes,
                "fp32",
                context.eager_kernels,
                before_batch=context.reporter.raise_if_stop_requested,
            )
    return {name: by_fingerprint[source.split.fingerprint] for name, source in sources.items()}


def _write_scores(
    context: TrainingContext, protocol_id: str, settings: DecodeSettings, hypotheses_by_split: dict[str, _Hypotheses]
) -> None:
    scores = ScoresRecord(
        update=context.record.model_update, averaged=context.record.averaged_updates, decode=settings, splits={}
    )
    files: dict[str, bytes] = {}
    for split_name, hypotheses in hypotheses_by_split.items():
        scores.splits[split_name], split_files = _score_split(context, split_name, hypotheses)
        files |= split_files
    files["scores.json"] = scores.to_bytes()  # written last, since it marks the protocol as scored

    context.reporter.lease.check(context.store)
    prefix = get_scores_prefix(context.spec.trial_id, protocol_id)
    for file_name, content in files.items():
        context.store.write(f"{prefix}/{file_name}", content)


def _score_split(
    context: TrainingContext, split_name: str, all_hypotheses: _Hypotheses
) -> tuple[SplitScores, dict[str, bytes]]:
    """Return the scores of one scored set, and the files to store with them, by name."""
    split = context.splits[split_name]
    rows = context.spec.scored_rows.get(split_name)
    language = context.spec.languages.get(split_name)
    metrics = context.purpose.metrics

    def select_scored(lines: list[str]) -> list[str]:
        return lines if rows is None else [lines[row] for row in rows]

    hypotheses = {pass_name: select_scored(lines) for pass_name, lines in all_hypotheses.items()}
    references = select_scored(split.list_texts(context.purpose.reference))
    files = serialize_hypothesis_files(split_name, select_scored(split.list_texts("id")), hypotheses, references)
    files[f"{split_name}.counts"] = serialize_counts(hypotheses, references, metrics, language)
    return score_passes(hypotheses, references, metrics, split.compute_subset_fingerprint(rows), language), files


def _load_best_valid_checkpoint(context: TrainingContext) -> Checkpoint:
    """Load the best checkpoint. If it is damaged and has no scores yet, record and load the next best instead."""
    damaged_update = context.record.model_update
    try:
        return context.checkpoints.load_checkpoint(damaged_update, with_optimizer=False)
    except DAMAGED_CHECKPOINT_ERRORS as error:
        fallback = _find_fallback_evaluation(context, damaged_update)
        if fallback is None:
            raise
        logger.debug("The best checkpoint, of update %d, is damaged", damaged_update, exc_info=True)
        cause = f"{error} The checkpoint of update {fallback.update} is used instead"

    context.reporter.record_incident(Intervention(kind="damage", update=damaged_update, cause=cause))
    greedy_dev = fallback.scores[context.spec.recipe.select_by]
    context.reporter.update_record(best_update=fallback.update, greedy_dev=greedy_dev)
    context.wait_for_all_ranks()
    context.reporter.write_record()
    return context.checkpoints.load_checkpoint(fallback.update, with_optimizer=False)


def _find_fallback_evaluation(context: TrainingContext, damaged_update: int) -> DevEvaluation | None:
    """Return the best evaluation that still has a checkpoint, unless stored scores already describe the damaged one."""
    updates = [update for update in context.checkpoints.list_complete_updates() if update != damaged_update]
    if not updates or context.store.list_keys(get_scores_prefix(context.spec.trial_id, "").rstrip("/")):
        return None
    history = context.checkpoints.load_checkpoint(updates[-1], with_optimizer=False).history
    history.lost = [evaluation.update for evaluation in history.evaluations if evaluation.update not in updates]
    return history.find_best_evaluation(context.spec.recipe)
