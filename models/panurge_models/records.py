"""The base class of every versioned JSON file in a store or a pulled model."""

import json
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError

from panurge_models.errors import InputError

FORMAT_VERSION = 4


class DamagedRecordError(InputError):
    """A record is not valid JSON, or does not match its schema."""


class Lineage(BaseModel):
    """The training sets of a model: those of its own trial, and of the trials that it was initialized from."""

    training_sets: list[Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]] = []
    """The digest of each training set's row hash file."""
    is_complete: bool = False
    """False if the hashes of some training set are not known."""


class Record(BaseModel):
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, source: str) -> Self:
        """Parse and validate `data`. `source` is its path or URI, for error messages."""
        try:
            fields = json.loads(data)
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(f"{source} was written by a newer Panurge. Upgrade to open it.")
            return cls.model_validate(fields)
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            raise DamagedRecordError(f"{source} is damaged: {field_path}: {first_error['msg']}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedRecordError(f"{source} is damaged, or Panurge did not write it.") from error
