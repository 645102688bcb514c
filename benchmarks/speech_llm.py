"""Checks a speech LLM that is built on a real LLM.

learning: whether its output depends on the audio, ends by itself, and is independent of its batch.
workers:  whether two workers at ZeRO stage 3 train the same weights as one.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

import panurge_models
from benchmarks.commands import JOBS_DIRECTORY, capture_panurge_output, make_parser, print_panurge_output, resolve_path
from panurge.data.registry import read_corpus
from panurge.data.shards.dataset import PreparedSplit
from panurge.evaluation.evaluate import evaluate_system
from panurge.planning.data_preparation import prepare_scored_split
from panurge.results.metrics import compute_scores
from tests.support.comparison import compute_max_difference

JOB_PATH = JOBS_DIRECTORY / "demo-speech-llm.yaml"
CORPUS = JOBS_DIRECTORY.parent / "platform/panurge/runner/demo_files/corpus"
SHORT_RUN_OVERRIDES = [
    "model.encoder=openai/whisper-tiny",
    "model.encoder_layer=2",
    "model.lora.dropout=0.1",
    "train.max_updates=6",
    "train.eval_every_updates=6",
    "train.adam_eps=1e-3",
    "train.augment.time_mask=0.1",
    "train.precision=fp32",
    "cluster.micro_batch_seconds=5",
    "decode.beam_size=1",
    "data.test=[{name: test, first: 4}]",
]


class UnbatchedOutput(NamedTuple):
    text: str
    ends_before_limit: bool


def train_and_pull(model_directory: Path, *overrides: str) -> Path:
    """Run the job on a new store beside `model_directory`, and pull its model there."""
    storage = model_directory.with_name(f"{model_directory.name}-runs")
    print_panurge_output("run", JOB_PATH, f"storage={storage}", *overrides)
    capture_panurge_output("pull", JOB_PATH.stem, model_directory, "--storage", storage)
    return model_directory


def decode_unbatched(model: Any, split: PreparedSplit, row: int) -> UnbatchedOutput:
    def search(states: torch.Tensor, frames: torch.Tensor) -> list[UnbatchedOutput]:
        (max_tokens,) = model.head.compute_token_limits(frames)
        (hypothesis,) = model.head.search(states, frames, [max_tokens], model.settings)
        text = " ".join("".join(model.head.texts(hypothesis.tokens)).split())
        return [UnbatchedOutput(text, len(hypothesis.tokens) + 1 < max_tokens)]

    return model.map_states([split.samples[row]], lambda _: split.read_waveform(row), search)[0]


def check_learning(output_directory: Path) -> None:
    start_time = time.monotonic()
    model = panurge_models.load(train_and_pull(output_directory / "model"))
    print(f"The job took {(time.monotonic() - start_time) / 60:.1f} minutes.")
    evaluation = evaluate_system(model, CORPUS)
    shuffled_bleu = evaluate_system(model, CORPUS, shuffle_audio=True).scores["bleu"]
    print(f"Test BLEU is {evaluation.scores['bleu']:.1f}, and {shuffled_bleu:.1f} with the audio shuffled.")
    references = [row.reference for row in evaluation.hypotheses]
    chance_bleu = compute_scores(references[1:] + references[:1], references, ["bleu"], "").scores["bleu"]
    print(f"Each reference scores {chance_bleu:.1f} against the previous one.")

    split = prepare_scored_split(read_corpus(CORPUS), "test", None, "translation")
    outputs = [decode_unbatched(model, split, row) for row in range(len(split.samples))]
    ended_count = sum(output.ends_before_limit for output in outputs)
    same_count = sum(output.text == row.hypothesis for output, row in zip(outputs, evaluation.hypotheses, strict=True))
    print(f"Of {len(outputs)} hypotheses, {ended_count} end before the limit, and {same_count} are the same unbatched.")


def compare_worker_counts(output_directory: Path) -> None:
    one_worker = train_and_pull(output_directory / "one", *SHORT_RUN_OVERRIDES)
    sharding_overrides = ["cluster.workers=2", "cluster.zero_stage=3"]
    two_workers = train_and_pull(output_directory / "two", *SHORT_RUN_OVERRIDES, *sharding_overrides)
    expected = load_file(one_worker / "model.safetensors")
    difference = compute_max_difference(load_file(two_workers / "model.safetensors"), expected)
    # LoRA's B matrices start at zero.
    change = max(float(tensor.abs().max()) for name, tensor in expected.items() if "lora_B" in name)
    print(f"Two workers at ZeRO-3 differ from one by {difference:.1e}, where LoRA's weights changed by {change:.1e}.")


def main() -> None:
    modes = {"learning": check_learning, "workers": compare_worker_counts}
    parser = make_parser(__doc__)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    arguments = parser.parse_args()
    modes[arguments.mode](arguments.output_directory)


if __name__ == "__main__":
    main()
