"""Runs docs/tutorial.md as it is written, on a small corpus in m-TEDx's layout and with a smaller model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import yaml

from tests.support.corpora import write_mtedx_corpus

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


def shrink_job(text, encoder_directory):
    job = yaml.safe_load(text)
    job["model"] |= {"encoder": str(encoder_directory), "decoder": {"layers": 1, "heads": 2, "width": 16}}
    job["train"] |= {"effective_batch": 4, "max_updates": 2}
    return job


@pytest.mark.slow
def test_the_tutorial_runs_from_an_archive_to_a_pulled_model(tmp_path, encoder):
    write_mtedx_corpus(tmp_path / "source", count=12)
    shutil.make_archive(tmp_path / "download", "gztar", tmp_path / "source")
    (tmp_path / "download.tar.gz").rename(tmp_path / "mtedx_fr-en.tgz")
    soundfile.write(tmp_path / "talk.mp3", *soundfile.read(tmp_path / "source/fr-en/data/test/wav/talk.flac"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    interpreters = {"sh": ["bash", "-e", "-c"], "python": [sys.executable, "-c"]}

    outputs = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), flags=re.DOTALL):
        if language == "yaml":
            (tmp_path / "first.yaml").write_text(yaml.dump(shrink_job(code, encoder("whisper"))))
            continue
        command = [*interpreters[language], code]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, code + result.stdout + result.stderr
        outputs.append(result.stdout)

    for name in ("first.html", "best/model.safetensors", "scored/test.hyp", "subtitles/talk.srt"):
        assert (tmp_path / name).is_file()
    trial_states = re.findall(r"^t[0-9a-f]{12} +\d +(\w+)", outputs[-1], flags=re.MULTILINE)
    assert sorted(trial_states) == ["new", "new", "reused", "reused"]
