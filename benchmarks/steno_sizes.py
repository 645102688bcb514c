"""Runs Sténo's base and large jobs on the real tower, for two updates a stage, and counts the pulled parameters.

Any small French corpus works: the units that its text lacks are filled in from Gemma's.
"""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file

import panurge_models
from benchmarks.commands import JOBS_DIRECTORY, capture_panurge_output, make_parser, resolve_path
from panurge_models.audio.io import SAMPLE_RATE
from panurge_models.inference.bundle import read_vocabulary
from panurge_models.model import build_head
from panurge_models.ops.packed_batch import pack_waveforms

SHORT_RUN_OVERRIDES = [
    "train={max_updates: 2, warmup_updates: 0, freeze_encoder_updates: 0, effective_batch: 2, eval_every_updates: 2}",
    "train.encoder_warmup_updates=0",
    "stages.granary=null",
    "stages.yodas=null",
    "stages.last=null",
]


def train_and_count_parameters(size: str, corpus: str, model_directory: Path) -> None:
    data_override = f"data={{corpus: {corpus}, dev: null, test: null}}"
    capture_panurge_output("run", JOBS_DIRECTORY / f"steno-{size}.yaml", data_override, *SHORT_RUN_OVERRIDES)
    capture_panurge_output("pull", f"steno-{size}", model_directory)
    tensors = load_file(model_directory / "model.safetensors")
    print(f"{size}: {sum(tensor.numel() for tensor in tensors.values()):,} stored parameters", flush=True)


@torch.no_grad()
def measure_growth_error(base_directory: Path, large_directory: Path) -> None:
    """Print how much the base model's output changes when its reader grows to the large model's depth."""
    base = panurge_models.load(base_directory, device="cpu")
    large_config = panurge_models.load(large_directory, device="cpu").config
    vocabulary_files = read_vocabulary(base_directory, large_config.settings)
    grown = build_head(large_config.settings, large_config.encoder, vocabulary_files).eval()
    grown.initialize_from_same_kind(base.head.state_dict())
    noise = torch.randn(10 * SAMPLE_RATE).numpy() / 10
    states = base.head.convert_states(base.encoder(pack_waveforms([noise])))
    error = (grown.compute_outputs(*states).values - base.head.compute_outputs(*states).values).abs().max()
    print(f"Growing from {len(base.head.blocks)} to {len(grown.blocks)} blocks changes the output by {error:g}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("corpus", metavar="CORPUS")
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    os.environ["PANURGE_STORAGE"] = str(output_directory / "runs")
    for size in ("base", "large"):
        train_and_count_parameters(size, arguments.corpus, output_directory / size)
    measure_growth_error(output_directory / "base", output_directory / "large")


if __name__ == "__main__":
    main()
