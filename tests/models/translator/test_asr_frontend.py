import torch

from panurge_models.ops.packed_batch import PackedBatch
from panurge_models.translator.asr_frontend import merge_repeats


def test_repeats_are_summed_within_an_utterance_and_blanks_are_dropped():
    paths = [[0, 4, 4, 0, 4, 5], [0, 0], [3, 0, 0, 2], [2, 2, 9]]
    vectors = PackedBatch.from_sequences([torch.arange(1.0, len(path) + 1)[:, None] for path in paths])
    merged = merge_repeats(vectors, torch.tensor([unit for path in paths for unit in path]))
    assert [sums[:, 0].tolist() for sums in merged.split()] == [[5, 5, 6], [0], [1, 4], [3, 3]]
