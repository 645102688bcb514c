from pathlib import Path

import pytest
import torch
import transformers

from panurge.artifacts.selection import read_initial_model_settings
from panurge.config.loading import load_job
from panurge.config.recipe import make_recipe
from panurge_models.encoders.gemma import GemmaTower
from panurge_models.encoders.spec import EncoderSpec
from panurge_models.model import build_head
from panurge_models.ops.packed_batch import SequenceLayout
from panurge_models.steno.symbols import UNITS_FILE, serialize_units
from tests.support.steno import build_small_steno, make_tower_states, make_transcript_texts

JOBS_DIRECTORY = Path(__file__).parents[3] / "jobs"


@pytest.mark.parametrize(
    ("name", "expected_count"), [("base", 109_475_647), ("large", 163_007_423), ("control", 109_475_647)]
)
def test_jobs_have_the_parameter_counts_of_the_model_card(tmp_path, name, expected_count):
    """This uses the real tower's shapes. benchmarks/steno_sizes.py counts the parameters in pulled files."""
    overrides = [f"data.{key}={tmp_path}" for key in ("corpus", "dev", "test")]
    loaded = load_job(JOBS_DIRECTORY / f"steno-{name}.yaml", overrides).resolve(read_initial_model_settings)
    configuration = loaded.configurations[0]
    settings = configuration.job.model
    config = transformers.Gemma4AudioConfig(subsampling_conv_channels=[128, 32]).to_dict()
    fields = {"name": "", "hub_id": None, "revision": "", "config": config, "preprocessor": {}}
    spec = EncoderSpec(**GemmaTower.geometry(config).model_dump(), **fields, layers=list(range(13)))
    units = serialize_units([f"u{index}" for index in range(settings.vocabulary)])
    with torch.device("meta"):
        head = build_head(settings, spec, {UNITS_FILE: units})
        tower = GemmaTower(spec, Path())
    tower.tune_top_layers(make_recipe(configuration, 10_000, "bf16").tune_encoder_layers)
    parameters = [*head.parameters(), *tower.parameters()]
    assert sum(parameter.numel() for parameter in parameters if parameter.requires_grad) == expected_count


@pytest.mark.parametrize("reader", [{}, {"block_kernel": 3}, {"block_kernel": 3, "heads": 0}])
def test_added_blocks_keep_the_output_and_get_gradients(gemma, reader):
    original = build_small_steno(gemma, reader)
    grown = build_small_steno(gemma, reader | {"layers": 5})
    grown.initialize_from_same_kind(original.state_dict())
    states = make_tower_states(30, 9)
    assert torch.equal(grown.compute_outputs(*states).values, original.compute_outputs(*states).values)

    loss, _ = grown(*states, make_transcript_texts(["un", "deux"]), 0, [])
    loss.backward()
    for block in grown.blocks:
        assert 0 < block.mlp_down.weight.grad.norm() < torch.inf


@pytest.mark.parametrize("reader", [{}, {"block_kernel": 5}])
@pytest.mark.parametrize("seeds", [[], [(1,), (2,)]])
def test_output_does_not_depend_on_its_batch(gemma, reader, seeds):
    head = build_small_steno(gemma, reader, chunked_share=1)
    states, layout = make_tower_states(70, 55)
    batched = head.run_reader(states, layout, seeds).split(layout.tolist())
    for index, utterance in enumerate(states.split(layout.tolist())):
        unbatched = head.run_reader(utterance, SequenceLayout([len(utterance)]), seeds[index : index + 1])
        torch.testing.assert_close(batched[index], unbatched)


def test_attention_ignores_later_chunks_only_in_training(gemma):
    head = build_small_steno(gemma, chunked_share=0.5)
    states, layout = make_tower_states(100)
    states_with_other_end = torch.cat([states[:99], states[99:].flip(-1)])

    def count_unaffected_outputs(seeds):
        original = head.compute_outputs(states, layout, seeds).values
        changed = head.compute_outputs(states_with_other_end, layout, seeds).values
        return int((original == changed).all(-1).sum())

    assert count_unaffected_outputs([]) == 0
    counts = [count_unaffected_outputs([(seed,)]) for seed in range(60)]
    # The last chunk starts at frame 96 for sizes 12, 24 and 48, and at frame 72 for size 36.
    assert set(counts) == {0, 72, 96}
    assert 20 < counts.count(0) < 40


def test_character_units_get_two_outputs_per_frame(gemma):
    head = build_small_steno(gemma, units="characters")
    assert head.compute_outputs(*make_tower_states(10)).layout.tolist() == [20]
