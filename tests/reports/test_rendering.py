"""Every format of one report, whose corpus and settings contain text that each format could interpret."""

import csv
import io
import re

import pytest
from lxml import html
from markdown_it import MarkdownIt
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from panurge.reports.exports import render_csv, render_latex, render_markdown
from panurge.reports.html import render_html
from panurge.reports.tensorboard import generate_event_files
from panurge.reports.terminal import render_text
from panurge.results.schemas import Intervention
from panurge.results.verdict import make_report_with_verdict
from panurge.storage import open_store
from tests.support.sweeps import corrupt_words, make_score_files, make_sentences, write_job

UNSAFE_TEXT = '=cmd|"x"!A1 <script>alert(1)</script> [a](http://x.test) *b* _c_ \\input{/x} 5% & $y$ \x1b[2J{{7*7}}'
DISPLAYED_TEXT = UNSAFE_TEXT.replace("\x1b", " ")
REFERENCES = [f"{DISPLAYED_TEXT} " * 3, *make_sentences(30)]
PUBLISHED_SCORE = 24


def render_all_formats(store, report):
    return [
        render_html(store, report),
        *(render(report) for render in (render_text, render_csv, render_markdown, render_latex)),
    ]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return open_store(str(tmp_path_factory.mktemp("runs")))


@pytest.fixture(scope="module")
def report(store):
    good_hypotheses = [["<img src=x>", *corrupt_words(REFERENCES[1:], 0.2, seed)] for seed in range(3)]
    bad_hypotheses = [[*corrupt_words(REFERENCES[:-1], 0.6, seed), ""] for seed in range(2)]
    configurations = {
        UNSAFE_TEXT: [make_score_files(hypotheses, REFERENCES) for hypotheses in good_hypotheses],
        "plain": [*(make_score_files(hypotheses, REFERENCES) for hypotheses in bad_hypotheses), "failed"],
        "late": ["pending"],
    }
    published = {"name": "<b>Table 8", "score": PUBLISHED_SCORE, "margin": 0.4, "where": {"model.encoder": UNSAFE_TEXT}}
    reporting = {"references": [published], "gpu_hour_price": 2.0}
    trial_fields = {"interventions": [Intervention(kind="rollback", update=12, cause=UNSAFE_TEXT, back_to=10)]}
    job = write_job(store, "job", configurations, "bleu", reporting, trial_fields, about_corpus=UNSAFE_TEXT)
    return make_report_with_verdict(store, job)


@pytest.fixture(scope="module")
def page(store, report):
    return html.fromstring(render_html(store, report))


def test_html_has_no_script_and_no_external_resource(page):
    assert not page.xpath("//script | //img | //a | //link | //*[@src] | //*[@href]")
    assert not re.search(r"url\(|@import", page.findtext(".//style"))


def test_html_has_the_verdict_and_the_event_markers(page, report):
    assert page.find_class("verdict")[0].text == report.verdict
    assert page.find_class("unfreeze")
    assert page.find_class("rollback")


@pytest.mark.parametrize(
    "expected", ["GPU hours: 3.50", "Cost: 7.00 EUR", "Settings that differ", "<b>Table 8", "failed"]
)
def test_html_has_each_section(page, expected):
    assert expected in page.text_content()


def test_html_shows_the_worst_and_the_most_changed_sentences_verbatim(page):
    worst = page.xpath("//h2[contains(., 'worst')]/following-sibling::div")[0]
    most_changed = page.xpath("//h2[contains(., 'changed')]/following-sibling::div")[0]
    assert DISPLAYED_TEXT in worst.text_content()
    assert "<img src=x>" in worst.text_content()
    assert len(most_changed) == 3  # the reference and two hypotheses


def test_seeds_and_the_published_score_are_plotted_on_one_scale(page, report):
    plot = page.find_class("strip")[0]
    positions = [float(dot.get("cx").removesuffix("%")) for dot in plot.iter("circle")]
    (published_position,) = (float(line.get("x1").removesuffix("%")) for line in plot.find_class("published"))
    offsets = [trial.test - PUBLISHED_SCORE for trial in report.trials if trial.scores]
    scale = (positions[0] - published_position) / offsets[0]
    assert scale > 0
    assert positions == pytest.approx([published_position + offset * scale for offset in offsets], abs=0.1)


def test_csv_has_no_formula_and_keeps_numbers_numeric(report):
    rows = list(csv.DictReader(io.StringIO(render_csv(report))))
    assert [row["status"] for row in rows] == ["finished"] * 5 + ["failed", "pending"]
    assert rows[0]["model.encoder"] == f"'{DISPLAYED_TEXT}"
    assert float(rows[3]["test_bleu_difference"]) < 0
    assert float(rows[0]["test_bleu"]) == report.trials[0].test


def test_markdown_renders_user_text_literally(report):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    rendered = html.fromstring(parser.render(render_markdown(report)))
    assert not rendered.xpath("//script | //a | //em | //b | //code")
    assert rendered.xpath("//td")[1].text == f"model.encoder={DISPLAYED_TEXT}"


def test_latex_has_no_command_or_comment_from_user_text(report):
    _, body = render_latex(report).split("\n", 1)
    assert "\\input" not in body
    assert not re.search(r"(?<!\\)[%#_]", body)
    assert [line.count(" & ") for line in body.splitlines()[4:9:2]] == [6, 6, 6]


def test_latex_typesets_the_symbols_of_its_headings(report):
    latex = render_latex(report)
    assert r"$\Delta$ vs \#1" in latex
    assert latex.isascii()


def test_terminal_text_has_no_escape_character(report):
    text = render_text(report)
    assert "\x1b" not in text
    assert DISPLAYED_TEXT in text


@pytest.mark.parametrize("heading", ["test BLEU 95% CI", "Δ vs #1", "p-value", "best dev BLEU (greedy)"])
def test_terminal_and_html_tables_share_their_headings(page, report, heading):
    assert heading in render_text(report)
    assert heading in [cell.text for cell in page.iter("th")]


def test_every_format_counts_the_rows_left_out_of_training(tmp_path):
    store = open_store(str(tmp_path))
    data = {"training_utterances": 90, "left_out": {"that recur in dev or test": 7, "longer than 30 s": 3}}
    job = write_job(store, "job", {"only": [make_score_files(REFERENCES, REFERENCES)]}, trial_fields={"data": data})
    report = make_report_with_verdict(store, job)
    expected = "Left out of training, 10 of 100 utterances: 7 that recur in dev or test, 3 longer than 30 s."
    for output in render_all_formats(store, report):
        assert expected in output
    assert report.model_dump()["configurations"][0]["trials"][0]["training_counts"] == [data]
    ((_, events),) = generate_event_files(store, job)
    (tmp_path / "events.out.tfevents").write_bytes(events)
    (scalar,) = EventAccumulator(str(tmp_path)).Reload().Scalars("data/left out, longer than 30 s")
    assert scalar.value == 3


@pytest.mark.parametrize("statuses", [["pending"], ["collapsed", "failed"]])
def test_job_without_scores_renders_in_every_format(tmp_path, statuses):
    store = open_store(str(tmp_path))
    report = make_report_with_verdict(store, write_job(store, "job", {"only": statuses}))
    for output in render_all_formats(store, report):
        assert statuses[0] in output


@pytest.mark.slow
def test_report_command_writes_every_format_without_importing_torch_or_ray(store, report, command, tmp_path):
    formats = ("html", "csv", "markdown", "latex", "tensorboard")
    options = [argument for name in formats for argument in (f"--{name}", name)]
    result = command("report", report.name, "--storage", store.uri, *options, PYTHONPROFILEIMPORTTIME="1")
    imported_modules = re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE)
    assert "jinja2" in imported_modules
    assert "torch" not in imported_modules
    assert "ray" not in imported_modules
    assert "Provisional" in result.stdout
    for name in formats:
        assert (tmp_path / name).stat().st_size

    run_directories = sorted(tmp_path.glob("tensorboard/job/*"))
    assert len(run_directories) == 7
    events = EventAccumulator(str(run_directories[0])).Reload()
    assert [(event.step, event.value) for event in events.Scalars("dev/greedy_bleu")] == [(10, 11), (20, 21)]
    assert len(events.Scalars("train/loss")) == 20


@pytest.mark.slow
def test_report_command_writes_to_standard_output_and_rejects_invalid_outputs(store, report, command):
    arguments = ["report", report.name, "--storage", store.uri]
    assert command(*arguments, "--csv", "-").stdout.startswith("job,rank,")
    assert "have the same output" in command(*arguments, "--csv", "-", "--json", status=2).stderr
    assert "cannot be written" in command(*arguments, "--html", ".", status=2).stderr
