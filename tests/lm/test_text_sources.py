import pytest

from panurge.lm.text_sources import read_paragraphs, split_sentences
from panurge_models.errors import InputError


def test_sentences_end_at_punctuation_but_not_at_abbreviations():
    sentences = split_sentences("M. Roux et J. Bon ont 3.5 €. « Oui ! » Il part… Étienne, etc. reste ? — Non.")
    assert sentences == ["M. Roux et J. Bon ont 3.5 €.", "« Oui !", "Il part…", "Étienne, etc. reste ?", "— Non."]


def test_a_line_over_the_length_limit_is_rejected(tmp_path):
    (tmp_path / "a.txt").write_text("a " * 6_000_000)
    with pytest.raises(InputError, match=r"a\.txt:1: .* at most"):
        list(read_paragraphs(tmp_path / "a.txt"))
