"""Trains a Sténo on real speech, builds a 4-gram from its training text, tunes that on dev, and scores with it.

OUT receives the language model and the pulled models. Trials go to the default store.
"""

from pathlib import Path

from benchmarks.commands import JOBS_DIRECTORY, add_job_arguments, make_parser, print_panurge_output


def train_and_score_with_lm(job_stem: str, corpus: str, output_directory: Path, overrides: list[str]) -> None:
    """Run jobs/`job_stem`.yaml, and write `greedy`, `lm` and `model` in `output_directory`."""
    job_path = JOBS_DIRECTORY / f"{job_stem}.yaml"
    overrides = [f"data.corpus={corpus}", *overrides]
    job_name = next((text.removeprefix("name=") for text in overrides if text.startswith("name=")), job_stem)
    greedy_directory = output_directory / "greedy"
    lm_directory = output_directory / "lm"
    set_options = [argument for override in overrides for argument in ("--set", override)]

    print_panurge_output("run", job_path, *overrides)
    print_panurge_output("pull", job_name, greedy_directory)
    print_panurge_output("lm", "build", lm_directory, "--job", job_path, *set_options)
    print_panurge_output("lm", "tune", greedy_directory, corpus, "--lm", lm_directory)
    print_panurge_output("run", job_path, *overrides, f"decode.lm={lm_directory}")
    print_panurge_output("pull", job_name, output_directory / "model")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("job_stem", metavar="JOB", help="the name of a file in jobs/, without .yaml")
    add_job_arguments(parser)
    arguments = parser.parse_args()
    train_and_score_with_lm(arguments.job_stem, arguments.corpus, arguments.output_directory, arguments.overrides)


if __name__ == "__main__":
    main()
