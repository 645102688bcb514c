"""Sweeps without training: simulated scores for the significance tests, and synthetic stores for the reports."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from panurge.results.history import DevEvaluation, History
from panurge.results.metrics import score_passes, serialize_hypothesis_files
from panurge.results.resampling_units import assign_clusters
from panurge.results.schemas import ConfigurationRecord, JobRecord, ScoresRecord, TrialRecord
from panurge.results.sentence_counts import compute_jackknife_scores, compute_scores_from_counts, serialize_counts
from panurge.results.significance import ScoreSample, compute_difference, pool_seed_variance
from panurge.results.store_keys import get_curves_key, get_job_key, get_scores_prefix, get_trial_key
from panurge_models.encoders.loading import describe_encoder
from panurge_models.settings import DecodeSettings

_LOG_MEL_SPEC = describe_encoder("log-mel", Path(), None, "", "last")
_PROTOCOL = "p"
_UPDATE_COUNT = 20
_WORDS = [
    "the", "a", "of", "speech", "model", "talk", "river", "people",
    "think", "world", "never", "light", "small", "child", "water", "time",
]  # fmt: skip


def simulate_significance_rate(sweep_count, means, seeds=3, seed_deviation=1.0, test_noise=0.5, cluster_count=100):
    """Return the fraction of sweeps in which any configuration differs significantly from the leader on dev.

    A score is the configuration's true mean from `means`, plus its seed's noise, which dev shares, plus the mean of
    the configuration's noise on each cluster. As in a report, the test sees only the scores and their jackknife.
    """
    configuration_count = len(means)
    pair_count = configuration_count * (configuration_count - 1) // 2
    rng = np.random.default_rng(configuration_count)
    significant_count = 0
    for _ in range(sweep_count):
        seed_noise = rng.normal(0, 1, (configuration_count, seeds)) * np.reshape(seed_deviation, (-1, 1))
        seed_scores = np.array(means)[:, None] + seed_noise
        cluster_noise = rng.normal(0, test_noise * cluster_count**0.5, (configuration_count, cluster_count))
        jackknife_noise = (cluster_noise.sum(1, keepdims=True) - cluster_noise) / (cluster_count - 1)
        samples = []
        for index, scores in enumerate(seed_scores):
            test_scores = scores + cluster_noise[index].mean()
            jackknife_scores = scores[:, None] + jackknife_noise[index]
            samples.append(ScoreSample((str(index),), test_scores, jackknife_scores, cluster_count - 1))

        dev_scores = seed_scores.mean(1) + rng.normal(0, test_noise, configuration_count)
        leader = samples[dev_scores.argmax()]
        pooled_variance = pool_seed_variance(samples)
        significant_count += any(
            compute_difference(sample, leader, pooled_variance, pair_count).is_significant
            for sample in samples
            if sample is not leader
        )
    return significant_count / sweep_count


def simulate_talk_sweeps(sweep_count, talk_deviation, talk_count=10, size_sigma=0.0, gap=0.0, resamples_talks=True):
    """Return the fraction of sweeps in which two systems of 3 seeds differ significantly, from simulated WER counts.

    Their difference on a talk is normal, with mean `gap` and deviation `talk_deviation`, in WER points. The set has
    about 1,000 utterances, and the talks' sizes are log-normal with `size_sigma`.
    """
    rng = np.random.default_rng(1)
    significant_count = 0
    for _ in range(sweep_count):
        relative_sizes = rng.lognormal(0, size_sigma, talk_count)
        talk_sizes = np.maximum(1, np.rint(1000 * relative_sizes / relative_sizes.sum())).astype(int)
        talk_ids = np.repeat(np.arange(talk_count), talk_sizes)
        utterance_count = len(talk_ids)
        recordings = talk_ids.tolist() if resamples_talks else range(utterance_count)
        clusters = assign_clusters([""] * utterance_count, recordings)
        labels = clusters.get_labels()

        word_counts = rng.integers(5, 30, utterance_count)
        talk_error_rates = rng.normal(0.2, 0.05, talk_count).clip(0.08, 0.9)
        base_error_rates = talk_error_rates[talk_ids] * rng.gamma(4, 0.25, utterance_count)
        gaps = rng.normal(gap / 100, talk_deviation / 100, talk_count)[talk_ids]
        samples = []
        for gap_fraction in (0.5, -0.5):
            error_rates = (base_error_rates + gap_fraction * gaps + rng.normal(0, 0.002, (3, 1))).clip(0, 1)
            error_counts = rng.binomial(word_counts, error_rates)
            counts = np.stack(np.broadcast_arrays(error_counts, word_counts), axis=2)  # (seed, utterance, 2)
            jackknife = np.array([compute_jackknife_scores("wer", seed_counts, labels) for seed_counts in counts])
            scores = compute_scores_from_counts("wer", counts.sum(1))
            samples.append(ScoreSample((str(gap_fraction),), scores, jackknife, clusters.compute_degrees_of_freedom()))
        significant_count += compute_difference(*samples, pool_seed_variance(samples)).is_significant
    return significant_count / sweep_count


def make_sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(_WORDS, rng.integers(4, 30))) for _ in range(count)]


def corrupt_words(lines, fraction, seed):
    """Return `lines` with each word replaced by a random one, with probability `fraction`."""
    rng = np.random.default_rng(seed)
    return [
        " ".join(rng.choice(_WORDS) if rng.random() < fraction else word for word in line.split()) for line in lines
    ]


def make_score_files(hypotheses, references, metrics=("bleu", "chrf"), fingerprint="same"):
    """Return the contents of a trial's score files by name, with the same lines for dev and for test."""
    passes = {"": hypotheses}
    utterance_ids = [f"u{index}" for index in range(len(references))]
    split_scores = score_passes(passes, references, metrics, fingerprint)
    counts = serialize_counts(passes, references, metrics)
    record = ScoresRecord(
        update=_UPDATE_COUNT, decode=DecodeSettings(), splits={"dev": split_scores, "test": split_scores}
    )
    files = {"scores.json": record.to_bytes()}
    for split in ("dev", "test"):
        files |= serialize_hypothesis_files(split, utterance_ids, passes, references)
        files[f"{split}.counts"] = counts
    return files


def write_job(store, name, configurations, metric="bleu", report=None, trial_fields=(), **job_fields):
    """Write a job and its trials to `store`, and return the job's record.

    `configurations` maps each value of `model.encoder` to a list with one item for each seed: the score files of a
    finished trial, or the status of any other.
    """
    configuration_records = []
    objects = {}
    for configuration_index, (encoder, outcomes) in enumerate(configurations.items()):
        id_prefix = f"t{name.encode().hex():0>6.6}{configuration_index:03x}"
        trial_ids = [f"{id_prefix}{seed_index:03x}" for seed_index in range(len(outcomes))]
        job = {"model": {"encoder": encoder}, "report": report or {}}
        configuration_records.append(
            ConfigurationRecord(settings={"model.encoder": encoder}, job=job, protocol=_PROTOCOL, trials=trial_ids)
        )
        for seed, (trial_id, outcome) in enumerate(zip(trial_ids, outcomes, strict=True), start=1):
            objects |= _make_trial_objects(trial_id, seed, outcome, metric, dict(trial_fields))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(store.write, objects, objects.values()))

    default_fields = {
        "updated": "",
        "about_corpus": "",
        "precision": "fp32",
        "micro_batch_seconds": 1,
        "segmentation": "utterance",
    }
    record = JobRecord(name=name, metric=metric, configurations=configuration_records, **default_fields | job_fields)
    store.write(get_job_key(name), record.to_bytes())
    return record


def _make_trial_objects(trial_id, seed, outcome, metric, trial_fields):
    """Return the contents of a trial's record, curves and scores, by their store keys."""
    status = outcome if isinstance(outcome, str) else "finished"
    default_fields = {
        "model": {},
        "encoder": _LOG_MEL_SPEC,
        "data": {},
        "updates": _UPDATE_COUNT,
        "best_update": _UPDATE_COUNT,
        "recipe": {"freeze_encoder_updates": 5, "max_updates": _UPDATE_COUNT},
        "worker_seconds": {"A100": 1800},
    }
    record = TrialRecord(id=trial_id, seed=seed, status=status, **default_fields | trial_fields)
    history = History(
        losses=[3 / update for update in range(1, _UPDATE_COUNT + 1)],
        gradient_norms=[1.0] * _UPDATE_COUNT,
        evaluations=[
            DevEvaluation(update=update, scores={metric: update + seed}, degenerate=False)
            for update in (_UPDATE_COUNT // 2, _UPDATE_COUNT)
        ],
    )
    objects = {get_trial_key(trial_id): record.to_bytes(), get_curves_key(trial_id): history.to_bytes()}
    if status == "finished":
        scores_prefix = get_scores_prefix(trial_id, _PROTOCOL)
        objects |= {f"{scores_prefix}/{file_name}": data for file_name, data in outcome.items()}
    return objects
