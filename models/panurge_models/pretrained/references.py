"""References to a model's pretrained parts besides its main encoder: a text model, and fused encoders."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

TEXT_MODEL_ROLE = "text_model"
# A role identifies a part within its model. It is also the name of the part's subdirectory in a pulled model.
Role = Annotated[str, Field(pattern=r"^(text_model|fused_[0-9]+)$")]
ROLE_PATTERNS = (TEXT_MODEL_ROLE, "fused_*")
PartDirectories = Mapping[str, Path]


def get_fused_role(index: int) -> str:
    return f"fused_{index}"


def strip_directory(name: str) -> str:
    """Return the last component of an absolute path, or a Hub id unchanged. Records must not hold local paths."""
    return PurePosixPath(name).name if name.startswith("/") else name


@dataclass(frozen=True)
class PartReference:
    """A pretrained model as a job file gives it, before its revision is pinned."""

    key: str
    """The dotted job key that names it."""
    name: str
    """A Hub id or an absolute path."""
    revision: str | None
    layer: Any = None
    """The `LayerChoice` of an encoder."""


class Pretrained(BaseModel):
    """A pretrained model that is pinned to an immutable revision."""

    model_config = ConfigDict(frozen=True)

    name: str
    hub_id: str | None
    revision: str
    """The Hub commit or, without a Hub id, the digest of its files."""
