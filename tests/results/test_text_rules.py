import pytest
import sacrebleu

from panurge.results.metrics import compute_scores
from panurge.results.sentence_counts import compute_scores_from_counts, compute_sentence_counts
from panurge.results.text_rules import parse_text_rules
from panurge.results.verdict import find_set_mismatch
from panurge_models.text.neutral import normalize_spoken, normalize_written

CHINESE = ["请在提示音之后留言。", "请用 Microsoft Teams 加入会议。"]


@pytest.mark.parametrize(
    ("references", "tokenizer"),
    [
        (CHINESE, "zh"),
        (["会議はもう始まっています。", "パスワードを入力してください。"], "char"),
        (["กรุณาฝากข้อความหลังเสียงสัญญาณ"], "char"),
        (["The sign at the gate of the old city says 北京."], "13a"),
        (["삐 소리 후에 메시지를 남겨 주세요."], "13a"),
    ],
)
def test_bleu_and_its_counts_use_the_tokenizer_of_the_script(references, tokenizer):
    hypotheses = [reference[1:] for reference in references]
    expected = sacrebleu.corpus_bleu(hypotheses, [references], tokenize=tokenizer).score
    assert expected > 50
    actual = compute_scores(hypotheses, references, ["bleu"], "")
    assert actual.scores["bleu"] == expected
    assert parse_text_rules(actual.signatures["bleu"]).tokenizer == tokenizer
    sums = compute_sentence_counts("bleu", hypotheses, references).sum(0, keepdims=True)
    assert compute_scores_from_counts("bleu", sums)[0] == pytest.approx(expected)


@pytest.mark.parametrize("language", [None, "nru"])
@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("ma˥ nu˧˥", "ma˩ nu˩"),
        ("ta\u02bc mi\u02bc", "ta mi"),
        ("tʰa kʷa", "tha kwa"),
        ("ma⁵⁵ ko²¹", "ma55 ko21"),
        ("3 cœur", "trois coeur"),
    ],
)
def test_digits_tones_and_modifier_letters_are_scored_outside_french(reference, hypothesis, language):
    assert compute_scores([hypothesis], [reference], ["wer"], "", language).scores["wer"] == 100
    assert normalize_spoken(reference) == reference
    assert normalize_written(reference) == reference


def test_neutral_normalization_folds_case_punctuation_and_unicode_forms():
    assert normalize_spoken("It\u2019s  \ufb01ne,\u00a0Rene\u0301-Paul: \uff13!") == "it's fine rené paul 3"


def test_scores_in_two_languages_are_comparable_only_if_their_references_normalize_equally():
    def find_mismatch(reference):
        return find_set_mismatch(
            [compute_scores(["x"], [reference], ["wer"], "", code) for code in ("fr", "mdw")], "wer"
        )

    assert find_mismatch("wó twεrε ya poo") is None
    assert "normalised in different ways" in find_mismatch("room 3")
