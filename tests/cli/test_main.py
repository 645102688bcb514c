"""The help of every command."""

import shlex

import pytest
import typer

from panurge.cli.main import app
from tests.support.cli import list_imported_modules, run_cli


def collect_commands(group, path=()):
    """Return the visible commands and groups under `group`, by the words that invoke them."""
    commands = {}
    for name, command in group.commands.items():
        if not command.hidden:
            commands[*path, name] = command
        if hasattr(command, "commands"):
            commands |= collect_commands(command, (*path, name))
    return commands


ROOT_COMMAND = typer.main.get_command(app)
COMMANDS = collect_commands(ROOT_COMMAND)
for_each_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


@pytest.fixture(autouse=True)
def use_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_the_command_names_are_the_documented_ones():
    expected = "demo check corpus run submit status logs stop ls report compare pull rm gc transcribe translate"
    expected += " evaluate label schema lm setup build tune"
    assert [path[-1] for path in COMMANDS] == expected.split()


@for_each_command
def test_the_list_of_commands_shows_the_whole_summary(path):
    summary = COMMANDS[path].help.partition("\n\n")[0]
    rows = [line.split(maxsplit=1) for line in run_cli(*path[:-1], "--help").stdout.splitlines()]
    assert [path[-1], summary] in rows


@for_each_command
def test_the_help_has_an_example_that_parses(path):
    prefix = " ".join(["panurge", *path])
    lines = [line.strip() for line in run_cli(*path, "--help").stdout.splitlines()]
    examples = [line for line in lines if line.startswith(prefix)]
    assert examples
    for example in examples:
        command_line, _, _redirection = example.partition(" > ")
        arguments = shlex.split(command_line.removeprefix(prefix))
        COMMANDS[path].make_context(path[-1], arguments, parent=typer.Context(ROOT_COMMAND))


@for_each_command
def test_every_parameter_has_help(path):
    assert [parameter.name for parameter in COMMANDS[path].params if not parameter.help] == []


@pytest.mark.slow
def test_startup_imports_neither_torch_nor_ray(command):
    assert not list_imported_modules(command("--help", PYTHONPROFILEIMPORTTIME="1")) & {"torch", "ray"}
