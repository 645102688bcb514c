"""The labelling jobs in jobs/labelling, and the manual's table of keys."""

import jsonschema
from ruamel.yaml import YAML

from panurge.config.label_loading import KEYS, load_label_job
from panurge.config.schema.job import build_json_schema
from tests.support.recipes import ROOT


def test_the_example_jobs_are_valid_and_hold_out_a_corpus():
    paths = list(ROOT.glob("jobs/labelling/*"))
    assert paths
    for path in paths:
        jsonschema.validate(YAML(typ="safe").load(path), build_json_schema())
        assert load_label_job(path, on_cluster=True).job.label.held_out


def test_the_manual_names_every_key():
    manual = (ROOT / "docs/labelling.md").read_text()
    undocumented_keys = [key for key in KEYS if f"`{key.partition('.columns')[0]}" not in manual]
    assert undocumented_keys == []
