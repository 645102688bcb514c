import json
import re

import jsonschema
import pytest

from panurge.config.key_validation import KEYS
from panurge.config.schema.job import build_json_schema
from tests.support.recipes import ROOT


def test_published_json_schema_is_current():
    published_schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    assert published_schema == build_json_schema(), "regenerate it with `panurge schema`"


def test_manual_documents_every_key():
    manual = (ROOT / "docs/jobs.md").read_text()
    # The manual describes the keys in epochs and the column names as two families.
    individual_keys = [key for key in KEYS if not re.search("_epochs$|columns", key)]
    assert [key for key in individual_keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    "job", [{"train": {"batch_size": 8}}, {"train": {"max_updates": 0}}, {"model": {"dropout": 1}}]
)
def test_json_schema_rejects_an_invalid_key_or_value(job):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.Draft202012Validator(build_json_schema()).validate(job)
