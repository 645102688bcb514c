import json
import shutil

import pytest
import torch

import panurge_models
from panurge.evaluation.evaluate import evaluate_system
from panurge.lm.build import build_from_paragraphs
from panurge.lm.build_inputs import build_lm
from panurge.lm.tune import DevEvaluator, search_rescoring
from panurge.training.devices import Gpu, Machine
from panurge_models.errors import InputError
from panurge_models.pretrained.references import Pretrained
from panurge_models.settings import DecodeSettings
from panurge_models.steno import lm_files
from panurge_models.steno.lm_decoder import search_best_path, search_n_best
from panurge_models.steno.rescoring import Rescorer, load_rescorer, search_rescored_path
from panurge_models.text_models.files import download_text_model
from panurge_models.words import join_words
from tests.support.steno import copy_trained_job, make_lattice, pull_model
from tests.support.text_models import SMALL_HUB_LLM

CPU = torch.device("cpu")
SUFFIX = " enfants de la ville sont dans le jardin"
SUFFIX_UNITS = [f" {word}" for word in SUFFIX.split()]
TEXTS = ["", "", " Les", " Le", *SUFFIX_UNITS, " son"]
# Only the first word is uncertain, and it leaves a 4-gram's context long before the verb.
AMBIGUOUS_LATTICE = make_lattice(TEXTS, {" Le": 0.7, " Les": 0.3}, *SUFFIX_UNITS)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """A 4-gram that knows the words and nothing of their order, with a real LLM to rescore."""
    directory = tmp_path_factory.mktemp("lm")
    build_from_paragraphs(directory, ["jardin les dans sont ville la de le enfants son"] * 5, [], 0.25, False, print)
    llm_directory = download_text_model(SMALL_HUB_LLM, None)
    llm = Pretrained(name=SMALL_HUB_LLM, hub_id=SMALL_HUB_LLM, revision=llm_directory.name)
    lm_files.write_llm(directory, llm, llm_directory)
    weights = {"alpha": 0.01, "beta": 0.0, "unknown_penalty": 0.0, "llm_weight": 0.5, "llm_bonus": 0.0}
    return DecodeSettings(lm=str(directory), beam_size=16, n_best=4, **weights)


@pytest.mark.slow
def test_real_llm_corrects_an_agreement_outside_the_ngram_context(settings):
    assert join_words(search_best_path(AMBIGUOUS_LATTICE, TEXTS, settings).words(TEXTS, 25)) == f"Le{SUFFIX}"
    candidates = search_n_best(AMBIGUOUS_LATTICE, TEXTS, settings)
    assert [candidate.text for candidate in candidates] == [f"Le{SUFFIX}", f"Les{SUFFIX}"]

    words = search_rescored_path(AMBIGUOUS_LATTICE, TEXTS, settings, CPU).words(TEXTS, 25)
    assert join_words(words) == f"Les{SUFFIX}"
    assert words[0]["conf"] == pytest.approx(0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("first_reference_word", "should_use_llm"), [("Les", True), ("Le", False)])
def test_tuning_gives_the_llm_a_weight_only_if_dev_improves(settings, first_reference_word, should_use_llm):
    dev = DevEvaluator([[AMBIGUOUS_LATTICE]], [[first_reference_word + SUFFIX]], TEXTS, settings, ["fr"])
    ((llm_weight, _), error_rates), *_ = search_rescoring(dev, load_rescorer(settings.lm, CPU))
    assert error_rates == [0]
    assert bool(llm_weight) == should_use_llm


@torch.no_grad()
def test_batched_scores_are_the_llm_log_probabilities(text_model):
    rescorer = Rescorer(text_model("gpt2"), CPU)
    texts = ["un deux trois quatre", "", "six </s>"]
    for text, score in zip(texts, rescorer(texts), strict=True):
        tokens = torch.tensor([[rescorer.start_token, *rescorer.tokens.encode(f"{text}\n")]])
        mean_loss = float(rescorer.model(tokens, labels=tokens).loss)
        assert score == pytest.approx(-mean_loss * (tokens.numel() - 1), rel=1e-4)


def test_all_scores_are_zero_if_a_text_exceeds_the_context(text_model):
    assert Rescorer(text_model("gpt2"), CPU)(["un " * 200, "deux"]) == [0, 0]


@pytest.mark.slow
def test_job_rescores_with_the_llm_of_its_lm_and_the_pulled_model_includes_it(recogniser, tones, text_model, tmp_path):
    job = copy_trained_job(recogniser, tmp_path, tones)
    lm_directory = tmp_path / "lm"
    build_lm(lm_directory, [], job=job.path, memory_gibibytes=0.25)
    overrides = [f"decode.lm={lm_directory}", "decode.beam_size=16"]
    overrides += ["decode.alpha=0", "decode.beta=0", "decode.unknown_penalty=0"]
    with pytest.raises(InputError, match="has no LLM"):
        job.make_plan(*overrides, "decode.llm_weight=1")

    lm_files.write_llm(lm_directory, Pretrained(name="tiny", hub_id=None, revision="any"), text_model())
    with pytest.raises(InputError, match="has no llm_weight"):
        job.make_plan(*overrides)

    config_path = lm_directory / lm_files.CONFIG_FILE
    rescoring_weights = {"llm_weight": 0.1, "llm_bonus": 0, "n_best": 8}
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | rescoring_weights))
    with pytest.raises(InputError, match=r"decode\.n_best .*\b16\b"):
        job.make_plan(*overrides, "decode.n_best=17")
    with pytest.raises(InputError, match=r"the LLM of decode\.lm takes"):
        job.make_plan(*overrides, machines=[Machine(4, [Gpu("V100", (7, 0), 2e-5)], False)])

    job.run(*overrides, "sweep.space.decode.llm_weight=[0, 10]")
    shutil.rmtree(lm_directory)
    ngram_scores, rescored_scores = (row.trials[0].scores["test"] for row in job.read_report().configurations)
    model = panurge_models.load(pull_model(job, tmp_path / "model", where=["decode.llm_weight=10"]))
    assert evaluate_system(model, tones).scores == rescored_scores
    # The LLM is random, so a large weight must make the result worse.
    assert rescored_scores["wer"] > ngram_scores["wer"]
