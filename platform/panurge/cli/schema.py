"""`panurge schema`."""

import json


def run_schema_command() -> None:
    """Print the JSON Schema of job files.

    Editors use it to complete and validate keys.

    \b
    Example:
      panurge schema > job.schema.json
    """
    from panurge.config.schema.job import build_json_schema

    print(json.dumps(build_json_schema(), indent=1))
