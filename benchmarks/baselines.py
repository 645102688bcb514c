"""Compares LLM rescoring, a pretrained decoder, Whisper and a cascade on the French prompts.

OUT receives the language models and the output of the baselines. Trials go to the default store.
"""

import shutil
from pathlib import Path

from benchmarks.commands import JOBS_DIRECTORY, make_parser, print_panurge_output, resolve_path
from benchmarks.steno_real_speech import train_and_score_with_lm

RESCORING_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
WHISPER = "openai/whisper-small"
CASCADE_OPTIONS = ["--then", "google/flan-t5-base", "--source-language", "French", "--target-language", "English"]


def compare_rescoring(corpus: str, output_directory: Path) -> None:
    train_and_score_with_lm("prompts-steno", corpus, output_directory, [])
    ngram_lm = output_directory / "lm"
    rescoring_lm = shutil.copytree(ngram_lm, output_directory / "lm-llm")
    greedy_model = output_directory / "greedy"
    print_panurge_output("lm", "tune", greedy_model, corpus, "--lm", rescoring_lm, "--llm", RESCORING_LLM)
    overrides = [f"data.corpus={corpus}", f"sweep.space.decode.lm=[{ngram_lm}, {rescoring_lm}]"]
    print_panurge_output("run", JOBS_DIRECTORY / "prompts-steno.yaml", *overrides)


def compare_translation(corpus: str, output_directory: Path) -> None:
    print_panurge_output("run", JOBS_DIRECTORY / "prompts-additions.yaml", f"data.corpus={corpus}")
    whisper_output = output_directory / "whisper"
    cascade_output = output_directory / "cascade"
    evaluate_whisper = ["evaluate", WHISPER, corpus, "--language", "fr"]
    print_panurge_output(*evaluate_whisper, "--task", "translate", "--out", whisper_output)
    print_panurge_output(*evaluate_whisper, "--task", "transcribe", *CASCADE_OPTIONS, "--out", cascade_output)
    for system in ("prompts-additions:variants=t5", whisper_output, cascade_output):
        for metric in ("bleu", "chrf"):
            print_panurge_output("compare", system, "prompts-additions:variants=plain", "--metric", metric)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("corpus", metavar="PROMPTS")
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    arguments = parser.parse_args()
    compare_rescoring(arguments.corpus, arguments.output_directory)
    compare_translation(arguments.corpus, arguments.output_directory)


if __name__ == "__main__":
    main()
