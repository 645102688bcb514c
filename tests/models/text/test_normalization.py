import pytest

from panurge_models.errors import InputError
from panurge_models.text.normalization import get_normalizer, require_language


@pytest.mark.parametrize(
    ("language", "expected"),
    [("fr", "room trois ma"), ("en", "room 3 ma˥"), ("nru", "room 3 ma˥"), (None, "room 3 ma˥")],
)
def test_french_rules_apply_to_french_only(language, expected):
    assert get_normalizer(language).spoken("Room 3, ma˥") == expected


@pytest.mark.parametrize(("setting", "expected_key"), [("data.language", "data.language"), ("--language", None)])
def test_unknown_language_is_rejected_if_it_changes_a_text(setting, expected_key):
    with pytest.raises(InputError, match=f'"3" is "trois" in French.* Set {setting} ') as caught:
        require_language(None, ["a room", "room 3"], "spoken", "the corpus", setting)
    assert caught.value.key == expected_key
