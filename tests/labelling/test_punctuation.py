import pytest

from panurge.labelling.punctuation import extract_restored_text


@pytest.mark.parametrize(
    ("answer", "is_accepted"),
    [
        ("Peut-être l\u2019an 2000, à Paris ?", True),
        ("Peut être l'an deux mille à Paris.", False),
        ("Peut-être l'an 2000, a Paris.", False),
        ("Voici : Peut-être l'an 2000, à Paris.", False),
        ("**Peut-être** l'an 2000, à Paris.", False),
        ("peut être l'an 2000 à paris", False),
        ("Peut-être l an 2000, à Paris.", False),
        ("Peut-être l'an -2000, à Paris.", False),
    ],
)
def test_an_answer_is_accepted_only_if_it_keeps_every_word(answer, is_accepted):
    expected = answer if is_accepted else None
    assert extract_restored_text("peut être l'an 2000 à paris", answer) == expected
