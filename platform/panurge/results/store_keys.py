"""The keys and prefixes of a store."""

JOBS_PREFIX = "jobs"
OPTIMIZER_FILE = "optimizer.safetensors"


def get_job_key(name: str) -> str:
    return f"{JOBS_PREFIX}/{name}.json"


def get_searches_prefix(job_name: str) -> str:
    return f"searches/{job_name}"


def get_probe_key(job_name: str, model: str) -> str:
    """Return the key of the value that `micro_batch_seconds: auto` resolved to for one of a job's models."""
    return f"probes/{job_name}/{model}.json"


def get_input_prefix(digest: str) -> str:
    """Return the prefix of an input that any node can fetch: a local model, a language model or a prepared split."""
    return f"inputs/{digest}"


def get_trial_prefix(trial_id: str) -> str:
    return f"trials/{trial_id}"


def get_trial_key(trial_id: str) -> str:
    return f"{get_trial_prefix(trial_id)}/trial.json"


def get_curves_key(trial_id: str) -> str:
    return f"{get_trial_prefix(trial_id)}/curves.json"


def get_traceback_key(trial_id: str) -> str:
    return f"{get_trial_prefix(trial_id)}/traceback.txt"


def get_vocabulary_prefix(trial_id: str) -> str:
    return f"{get_trial_prefix(trial_id)}/vocabulary"


def get_checkpoints_prefix(trial_id: str) -> str:
    return f"{get_trial_prefix(trial_id)}/checkpoints"


def get_checkpoint_prefix(trial_id: str, update: int) -> str:
    return f"{get_checkpoints_prefix(trial_id)}/{update:08d}"


def get_average_prefix(trial_id: str) -> str:
    return f"{get_checkpoints_prefix(trial_id)}/average"


def get_scores_prefix(trial_id: str, protocol: str) -> str:
    return f"{get_trial_prefix(trial_id)}/scores/{protocol}"
