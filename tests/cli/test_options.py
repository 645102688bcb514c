"""`--layout`, which every command that reads a corpus shares."""

import json

import pytest

from tests.support.cli import run_cli
from tests.support.corpora import write_tsv_corpus
from tests.support.layouts import write_file
from tests.support.steno import pull_model


@pytest.fixture
def ambiguous_corpus(tmp_path):
    """TSV lists, which detection selects, beside JSON Lines lists of one utterance each."""
    directory = write_tsv_corpus(tmp_path / "corpus", 3, 2, 2)
    for split, transcript in {"train": "bonjour", "dev": "merci", "test": "pardon"}.items():
        write_file(directory / f"{split}.jsonl", [{"audio": f"audio/{split}0.wav", "text": transcript}])
    return directory


def build_lm_with_cli(directory, *arguments):
    return run_cli("lm", "build", directory, *arguments, "--memory", "0.25")


@pytest.mark.slow
def test_evaluate_reads_the_named_layout(tmp_path, ambiguous_corpus, recogniser):
    model_directory = pull_model(recogniser, tmp_path / "model")
    result = run_cli("evaluate", model_directory, ambiguous_corpus, "--layout", "jsonl", "--json")
    assert [row["reference"] for row in json.loads(result.stdout)["hypotheses"]] == ["pardon"]


@pytest.mark.slow
def test_lm_tune_reads_the_named_layout(tmp_path, ambiguous_corpus, recogniser):
    model_directory = pull_model(recogniser, tmp_path / "model")
    build_lm_with_cli(model_directory / "lm", ambiguous_corpus)
    # Only the dev split of the TSV lists was held out.
    result = run_cli("lm", "tune", model_directory, ambiguous_corpus, "--layout", "jsonl")
    assert f"--held-out {ambiguous_corpus}" in result.stderr


def test_lm_build_reads_sources_in_the_named_layout(tmp_path, ambiguous_corpus):
    build_lm_with_cli(tmp_path / "lm", ambiguous_corpus, "--layout", "jsonl")
    assert (tmp_path / "lm/unigrams.txt").read_text().split() == ["bonjour"]


def test_lm_build_reads_held_out_corpora_in_the_named_layout(tmp_path, ambiguous_corpus):
    (tmp_path / "text.txt").write_text("Merci. Salut.")
    build_lm_with_cli(tmp_path / "lm", tmp_path / "text.txt", "--held-out", ambiguous_corpus, "--layout", "jsonl")
    assert (tmp_path / "lm/unigrams.txt").read_text().split() == ["salut"]


def test_lm_build_rejects_a_layout_that_applies_to_no_corpus(tmp_path):
    (tmp_path / "text.txt").write_text("Salut.")
    result = build_lm_with_cli(tmp_path / "lm", tmp_path / "text.txt", "--layout", "jsonl")
    assert "--layout jsonl has no effect" in result.stderr
