"""`panurge demo`: trains, reports, pulls and evaluates a small job on the built-in corpus."""

import json
import shutil
from pathlib import Path

import soundfile

import panurge_models
from panurge.artifacts.export import export_model
from panurge.artifacts.selection import read_initial_model_settings, select_trial
from panurge.config.loading import load_job
from panurge.config.schema.data import Data
from panurge.data.registry import read_corpus
from panurge.evaluation.evaluate import evaluate_system
from panurge.planning.data_preparation import prepare_scored_split
from panurge.reports.console import results
from panurge.reports.html import render_html
from panurge.reports.terminal import render_text
from panurge.results.ranking import Report
from panurge.runner.run import run_job
from panurge.storage import open_store, resolve_storage
from panurge_models.audio.io import SAMPLE_RATE

DEMO_DIRECTORY = Path("panurge-demo")
BUNDLED_DEMO_DIRECTORY = Path(__file__).with_name("demo_files")


def copy_demo_files(storage: str | None) -> Path:
    """Copy the demo's job file and corpus under the working directory, and return the job file's path.

    An existing file is kept, since the user may have edited it.
    """
    job_path = DEMO_DIRECTORY / "demo.yaml"
    for source in BUNDLED_DEMO_DIRECTORY.rglob("*"):
        target = DEMO_DIRECTORY / source.relative_to(BUNDLED_DEMO_DIRECTORY)
        if not source.is_file() or target.exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
        if target == job_path and storage:
            target.write_text(f"{target.read_text()}storage: {json.dumps(resolve_storage(storage))}\n")
    return job_path


def run_demo(storage: str | None) -> Report:
    """Run the demo job in `storage`, or in the default store, and show its report and its best model."""
    job_path = copy_demo_files(storage)
    overrides = [f"storage={json.dumps(storage)}"] if storage else []
    loaded = load_job(job_path, overrides).resolve(read_initial_model_settings)
    report = run_job(loaded)
    results.print(render_text(report))
    if report.best_trial is None:
        return report

    store = open_store(loaded.job.storage)
    report_path = DEMO_DIRECTORY / "report.html"
    report_path.write_text(render_html(store, report), encoding="utf-8")
    model_directory = DEMO_DIRECTORY / f"model-{report.best_trial}"
    if not model_directory.exists():
        export_model(store, select_trial(store, report.name), model_directory)
    results.print(f"\nPulled the best model to {model_directory}")
    _show_pulled_model(model_directory, loaded.job.data)
    results.print(f"\nNext: open {report_path}; or edit {job_path}, then `panurge run {job_path}`.")
    return report


def _show_pulled_model(model_directory: Path, data: Data) -> None:
    """Print the model's test score, its score on shuffled audio as a control, and one translation."""
    model = panurge_models.load(model_directory)
    columns = data.columns.mapping
    evaluation = evaluate_system(model, data.dev_corpus, shuffle_audio=False, columns=columns)
    control = evaluate_system(model, data.dev_corpus, shuffle_audio=True, columns=columns)

    corpus = read_corpus(data.dev_corpus, columns=columns)
    test_split = prepare_scored_split(corpus, "test", None, model.purpose.reference)
    clip_path = DEMO_DIRECTORY / "clip.wav"
    soundfile.write(clip_path, test_split.read_waveform(0), SAMPLE_RATE)
    results.print(
        f"Test BLEU {evaluation.scores['bleu']:.1f}; {control.scores['bleu']:.1f} with the audio shuffled.\n"
        f"{evaluation.about_corpus}\n"
        f"\nA held-out clip, {clip_path}\n"
        f"  transcript: {test_split.rows[0].transcript}\n"
        f"  reference:  {test_split.rows[0].translation}\n"
        f"  translated: {model.translate(clip_path)}"
    )
