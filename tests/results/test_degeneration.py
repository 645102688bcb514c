from panurge.results.degeneration import compute_degeneration_rates

REFERENCES = [f"sentence number {index} of the set" for index in range(12)]
EMPTY_AND_LOOPING = [
    line for index in range(3) for line in ("", " ", f"it is {index} " + "of the " * 9, f"a{index}" + "e" * 30)
]


def is_degenerate(hypotheses, references):
    return compute_degeneration_rates(hypotheses, references).is_degenerate


def test_any_mix_of_empty_and_looping_outputs_is_degenerate():
    rates = compute_degeneration_rates(EMPTY_AND_LOOPING, REFERENCES)
    assert rates.empty == 0.5
    assert rates.looping == 0.5
    assert rates.is_degenerate


def test_natural_repetition_is_not_a_loop():
    hypotheses = ["no, no, no", "very very good", "one thousand is 1000"]
    assert compute_degeneration_rates(hypotheses, REFERENCES[:3]).total == 0


def test_outputs_do_not_count_if_their_references_are_empty_or_looping_too():
    assert compute_degeneration_rates(EMPTY_AND_LOOPING, EMPTY_AND_LOOPING).total == 0


def test_constant_output_is_degenerate_unless_the_references_are_constant_too():
    references = [f"sentence {index}" for index in range(20)]
    assert is_degenerate(["the"] * 19 + ["a"], references)
    assert is_degenerate([""] * 20, references)
    assert not is_degenerate(references, references)
    assert not is_degenerate(["yes"] * 20, ["yes"] * 19 + ["no"])
