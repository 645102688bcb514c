import unicodedata

import pytest

from panurge.config.loading import load_job
from panurge_models.errors import InputError
from tests.support.recipes import TRANSLATOR_JOB, list_learning_rates


@pytest.mark.parametrize(
    ("text", "overrides", "expected"),
    [
        ("train: {learning_rate: 1e-4}", [], [0.0001]),
        ("sweep: {space: {train.learning_rate: [1e-4, 3E-5]}}", [], [0.0001, 0.00003]),
        ("", ["train.learning_rate=1e-4"], [0.0001]),
    ],
)
def test_scientific_notation_is_a_number(load_job_text, text, overrides, expected):
    assert list_learning_rates(load_job_text(TRANSLATOR_JOB + text, *overrides)) == expected


def test_scientific_notation_is_accepted_for_an_integer(load_job_text):
    assert load_job_text(TRANSLATOR_JOB + "train: {max_updates: 12e3}").job.train.max_updates == 12_000


@pytest.mark.parametrize(
    ("text", "message"),
    [("#" * 100_001, "larger than 100 kB"), ("train: &a [*a]", "aliases expand to more")],
    ids=["bytes", "aliases"],
)
def test_file_over_a_size_limit_is_rejected(load_job_text, text, message):
    with pytest.raises(InputError, match=message):
        load_job_text(TRANSLATOR_JOB + text)


@pytest.mark.parametrize("values", ["[1e-4, 2,5e-4]", "[2,5e-4]", "[0,1, 0,2]"])
def test_decimal_comma_in_a_list_is_rejected(tmp_path, values):
    path = tmp_path / "job.yaml"
    path.write_text(f"name: a\nsweep.space.train.learning_rate: {values}\nsweep.seeds: [1,2, 3]")
    with pytest.raises(InputError, match=r"job.yaml:2: .* may be one number or two"):
        load_job(path)


def test_unevenly_spaced_list_of_integers_is_accepted(load_job_text):
    assert load_job_text(TRANSLATOR_JOB + "sweep.seeds: [1,2, 3]").job.sweep.seeds == [1, 2, 3]


def test_job_name_is_normalized_to_nfc(load_job_text):
    text = unicodedata.normalize("NFD", TRANSLATOR_JOB.replace("mine", "été"))
    assert load_job_text(text).job.name == "été"


def test_syntax_error_names_the_line_of_a_no_break_space(load_job_text):
    with pytest.raises(InputError, match="Line 6 has a no-break space"):
        load_job_text(TRANSLATOR_JOB + "train:\N{NO-BREAK SPACE}x\ndecode: {}")
