import pytest
import torch

from panurge.data.registry import read_corpus
from panurge.labelling.model_loading import pin_labelling_model
from panurge.labelling.teachers import load_teacher
from panurge.planning.data_preparation import prepare_scored_split
from panurge_models.inference.batched import run_splitting_on_oom
from tests.support.recipes import ROOT

CPU = torch.device("cpu")


def test_a_batch_that_runs_out_of_memory_is_split():
    def process_at_most_two(batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return batch

    assert run_splitting_on_oom(process_at_most_two, list(range(7))) == list(range(7))


@pytest.mark.slow
def test_whispers_confidence_in_a_batch_equals_the_mean_token_probability_of_the_clip_alone():
    split = prepare_scored_split(
        read_corpus(ROOT / "platform/panurge/runner/demo_files/corpus"), "test", 2, "transcript"
    )
    whisper = pin_labelling_model("openai/whisper-tiny")
    short_waveform = split.read_waveform(1)[:12_000]
    _, output = load_teacher(whisper, "fr", CPU)([split.read_waveform(0), short_waveform])

    model, processor = whisper.load_with_processor("AutoModelForSpeechSeq2Seq", CPU)
    inputs = processor(short_waveform, sampling_rate=16_000, return_tensors="pt")
    expected = model.generate(
        **inputs, language="fr", output_scores=True, return_dict_in_generate=True, max_new_tokens=30
    )
    log_probabilities = model.compute_transition_scores(expected.sequences, expected.scores, normalize_logits=True)
    assert output.text
    assert output.text == processor.decode(expected.sequences[0], skip_special_tokens=True).strip()
    assert output.confidence == pytest.approx(float(log_probabilities.mean().exp()), abs=1e-4)
