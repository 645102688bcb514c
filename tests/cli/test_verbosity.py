import logging

import pytest

from tests.support.cli import run_cli

LOGGER_NAMES = ("panurge", "panurge_models")


@pytest.fixture(autouse=True)
def restore_loggers(monkeypatch):
    loggers = [logging.getLogger(name) for name in LOGGER_NAMES]
    for logger in loggers:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", True)
    yield
    for logger in loggers:
        logger.setLevel(logging.NOTSET)


@pytest.fixture
def failing_arguments(tmp_path, corpus):
    """A command whose `InputError` is caused by a `UnicodeDecodeError`."""
    text_path = tmp_path / "text.txt"
    text_path.write_bytes("été".encode("cp1252"))
    return ["lm", "build", tmp_path / "lm", text_path, "--held-out", corpus]


@pytest.mark.parametrize("index", [0, 1, 2, 6])
def test_verbose_prints_the_traceback_and_its_cause_in_any_position(failing_arguments, index):
    failing_arguments.insert(index, "--verbose")
    result = run_cli(*failing_arguments)
    assert result.exit_code == 2
    assert result.stdout == ""
    assert "UnicodeDecodeError" in result.stderr
    assert "was the direct cause of the following exception" in result.stderr


def test_without_verbose_an_error_is_one_line(failing_arguments):
    result = run_cli(*failing_arguments)
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1


def test_verbose_given_twice_prints_the_traceback_once(failing_arguments):
    result = run_cli("--verbose", *failing_arguments, "--verbose")
    assert result.stderr.count("The command failed.") == 1


@pytest.mark.parametrize("name", LOGGER_NAMES)
def test_verbose_sends_debug_records_to_standard_error(name, monkeypatch):
    def log_and_return_schema():
        logging.getLogger(f"{name}.module").debug("a debug record")
        return {}

    monkeypatch.setattr("panurge.config.schema.job.build_json_schema", log_and_return_schema)
    assert run_cli("schema").stderr == ""
    result = run_cli("schema", "--verbose")
    assert result.stdout == "{}\n"
    assert f"DEBUG {name}.module: a debug record" in result.stderr
