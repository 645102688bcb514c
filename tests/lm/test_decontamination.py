import pytest

from panurge.lm.decontamination import HeldOutIndex


@pytest.mark.parametrize(
    ("sentence", "is_overlap"),
    [
        ("hier b c d e f g h i demain", True),
        ("hier b c d e f g h demain", False),
        ("au revoir", True),
        ("merci", True),
        ("merci au revoir", True),
        ("au revoir monsieur", False),
        ("il a vingt et un ans", True),
        ("a b c", False),
    ],
)
def test_a_sentence_overlaps_if_it_shares_eight_words_or_equals_a_shorter_one(sentence, is_overlap):
    index = HeldOutIndex(["A b, c d e f g h i j.", "Merci ! Au revoir.", "Il a 21 ans"], "fr")
    assert index.find_overlaps([sentence]) == [is_overlap]


def test_an_excerpt_is_found_across_a_sentence_boundary():
    assert HeldOutIndex(["a b c d e f g h"]).find_overlaps(["x", "y a b c", "d e f g h", "z"]) == [
        False,
        True,
        True,
        False,
    ]
