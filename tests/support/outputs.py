"""The test hypotheses that a job stored, and those that a pulled model decodes."""

import panurge_models
from panurge.evaluation.evaluate import evaluate_system
from panurge.results.store_keys import get_scores_prefix


def read_stored_hypotheses(job):
    prefix = get_scores_prefix(job.trial_id, job.read_report().configurations[0].protocol)
    return job.store.read(f"{prefix}/test.hyp").decode().splitlines()


def decode_test_split(model_directory, corpus, **load_options):
    evaluation = evaluate_system(panurge_models.load(model_directory, **load_options), corpus)
    return [row.hypothesis for row in evaluation.hypotheses]
