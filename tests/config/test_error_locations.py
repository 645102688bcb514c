import pytest

from panurge.config.error_locations import annotate_error_location
from panurge.config.loading import load_job
from panurge_models.errors import InputError


@pytest.fixture
def configuration(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("name: a\ndata.corpus: .\nmodel.kind: translator\nmodel.encoder: log-mel\nmodel.vocabulary: 30")
    return load_job(path).resolve(None).configurations[0]


@pytest.mark.parametrize(("error_key", "expected_line"), [("model.vocabulary", 5), ("train.max_updates", 2), (None, 2)])
def test_location_is_that_of_the_error_key_or_else_of_a_fallback_key(configuration, error_key, expected_line):
    with (
        pytest.raises(InputError, match=rf"job.yaml:{expected_line}: see model.encoder$"),
        annotate_error_location(configuration, "data.dev", "data.corpus"),
    ):
        raise InputError("see model.encoder", key=error_key)


def test_nested_blocks_add_one_location_and_keep_the_cause(tmp_path, configuration):
    cause = InputError("wrong")
    with (
        pytest.raises(InputError) as raised,
        annotate_error_location(configuration, "name"),
        annotate_error_location(configuration, "data.corpus"),
    ):
        raise cause
    assert str(raised.value) == f"{tmp_path}/job.yaml:2: wrong"
    assert raised.value.__cause__ is cause
