"""Job files and recipes for tests: minimal ones, and those that the repository bundles."""

from pathlib import Path

from panurge.config.configuration import Configuration
from panurge.config.recipe import make_recipe
from panurge.config.schema.job import Job

ROOT = Path(__file__).parents[2]
JOB_PATHS = sorted(ROOT.glob("jobs/*.yaml"))
SEARCH_SPACE_PATHS = sorted(ROOT.glob("search_spaces/*"))

# Five lines that end inside `model`, so that a test can append keys of the model or of the job from line 6.
TRANSLATOR_JOB = "name: mine\ndata: {corpus: .}\nmodel:\n  kind: translator\n  encoder: org/encoder\n"
STENO_JOB = TRANSLATOR_JOB.replace("translator", "steno")


def make_search_space_arguments(space_path):
    """Return the path of a bundled job that suits the search space at `space_path`, and the overrides that apply it."""
    job_name = "steno-base" if "steno" in space_path.name else "mtedx-fr-en"
    overrides = [f"sweep.space={space_path}"]
    if "uniform" in space_path.read_text():
        overrides.append("sweep.search=random")
    return ROOT / f"jobs/{job_name}.yaml", overrides


def make_test_recipe(**train_settings):
    """Return a translator's fp32 recipe, for a corpus of 100 updates an epoch."""
    model = {"kind": "translator", "encoder": "org/any"}
    job = Job(name="any", data={"corpus": "any"}, model=model, train=train_settings)
    configuration = Configuration(swept_values={}, job=job, key_locations={})
    return make_recipe(configuration, updates_per_epoch=100, precision="fp32")


def list_learning_rates(loaded):
    return [configuration.job.train.learning_rate for configuration in loaded.configurations]
