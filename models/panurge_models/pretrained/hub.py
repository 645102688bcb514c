"""Downloads models from the Hugging Face Hub, and pins a model's name to a revision."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from panurge_models.errors import InputError
from panurge_models.pretrained.model_files import (
    ENCODER_CONFIG_FILES,
    PICKLE_PATTERNS,
    SAFETENSORS_PATTERNS,
    list_weight_files,
)
from panurge_models.pretrained.references import Pretrained, strip_directory

_PROGRESS_DELAY_SECONDS = 2


class PinnedModel(NamedTuple):
    pin: Pretrained
    directory: Path
    """The model's files on this machine."""


def is_hub_id(model: str | Path) -> bool:
    """Return whether `model` has the form OWNER/NAME, and OWNER is not a local path."""
    path = Path(model)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path.as_posix())) and not path.parent.exists()


def download_snapshot(hub_id: str, revision: str | None, extra_patterns: Sequence[str] = ()) -> Path:
    """Download a model into the Hub cache, and return its directory, whose name is the commit hash.

    Args:
        hub_id: The repository, as OWNER/NAME.
        revision: A branch, tag or commit. None selects the main branch.
        also: Glob patterns of files to download besides the configs, Python files and weights.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils.tqdm import tqdm

    class DelayedProgressBar(tqdm):
        """Prints nothing for a model that is already cached."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": _PROGRESS_DELAY_SECONDS})

    try:
        # Many repositories hold both formats. Pickles are downloaded only if there are no safetensors.
        for weight_patterns in (SAFETENSORS_PATTERNS, PICKLE_PATTERNS):
            patterns = [*ENCODER_CONFIG_FILES, "*.py", *weight_patterns, *extra_patterns]
            directory = Path(
                snapshot_download(hub_id, revision=revision, allow_patterns=patterns, tqdm_class=DelayedProgressBar)
            )
            if list_weight_files(directory):
                break
    except GatedRepoError as error:
        raise InputError(f"{hub_id} is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except Exception as error:  # the Hub client does not wrap the errors of its HTTP library
        summary = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{hub_id} is not a directory, and could not be downloaded from the Hub: {summary} "
            "Check the name, the network and `hf auth login`."
        ) from error
    return directory


def pin_model(
    name: str,
    revision: str | None,
    compute_digest: Callable[[Path], str],
    download: Callable[[str, str | None], Path] = download_snapshot,
    resolve_directory: Callable[[str], Path] = Path,
) -> PinnedModel:
    """Resolve a model's name to an immutable revision and a local directory.

    Args:
        name: An absolute path, or else a Hub id.
        revision: The branch, tag or commit of a Hub id.
        compute_digest: Maps a local directory to the digest of its files, which serves as its revision.
        download: Maps a Hub id and a revision to a directory whose name is the commit hash.
        resolve_directory: Maps an absolute `name` to its location on this machine.
    """
    if Path(name).is_absolute():
        directory = resolve_directory(name)
        pin = Pretrained(name=strip_directory(name), hub_id=None, revision=compute_digest(directory))
    else:
        directory = download(name, revision)
        pin = Pretrained(name=name, hub_id=name, revision=directory.name)
    return PinnedModel(pin, directory)
