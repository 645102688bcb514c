"""Downloads what the tests need beyond Python packages: an S3 server, and a small Whisper, LLM and T5."""

import asyncio
import sys
from pathlib import Path

import rattler

from panurge.labelling.model_loading import pin_labelling_model

SEAWEEDFS = Path(sys.prefix) / "seaweedfs"


async def install_seaweedfs() -> None:
    packages = await rattler.solve(
        ["conda-forge"], ["seaweedfs=4.18"], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(packages, SEAWEEDFS, show_progress=False)


if __name__ == "__main__":
    if not (SEAWEEDFS / "bin" / "weed").is_file():
        print(f"Installing SeaweedFS from conda-forge in {SEAWEEDFS}", file=sys.stderr)
        asyncio.run(install_seaweedfs())
    for model in ("openai/whisper-tiny", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"):
        pin_labelling_model(model)
