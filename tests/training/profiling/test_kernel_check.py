import pytest

from panurge.training.dataloading.feature_sources import FeatureSource
from panurge.training.profiling.kernel_check import check_kernels, select_check_rows
from panurge_models.encoders import wav2vec2
from panurge_models.errors import InputError
from panurge_models.model import build_head
from panurge_models.ops.kernels import Kernels
from panurge_models.ops.packed_batch import CPU
from tests.support.encoders import load_test_encoder
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow


def test_check_accepts_correct_kernels_and_names_the_setting_for_wrong_ones(tmp_path, corpus, encoder, monkeypatch):
    (trial,) = LocalJob(tmp_path, corpus, {"model.encoder": encoder()}).make_plan().trials.values()
    stage = trial.stage
    head = build_head(stage.configuration.job.model, stage.model_source.encoder, stage.training_set.vocabulary)
    audio = FeatureSource(stage.dataset.splits["train"], CPU)
    rows = select_check_rows(audio.split.samples, stage.training_set.rows)
    arguments = (load_test_encoder(encoder()), head, audio, rows, stage.recipe, Kernels.FAST)
    check_kernels(*arguments)

    convolve = wav2vec2.convolve

    def convolve_with_wrong_gradient(values, layout, convolution):
        output = convolve(values, layout, convolution)
        return output if layout.kernels is Kernels.REFERENCE else output.detach()

    monkeypatch.setattr(wav2vec2, "convolve", convolve_with_wrong_gradient)
    with pytest.raises(InputError, match=r"wrong gradients in fp32.*cluster\.kernels: reference"):
        check_kernels(*arguments)
