"""Trains from S3 through a cache of a quarter of the corpus, and from a directory, and compares the weights.

The S3 run is submitted to two Ray nodes, each with its own cache and one of the trial's two workers.
Run this under scripts/offline.
"""

import os
import time
from contextlib import ExitStack

from benchmarks.commands import make_parser, resolve_path
from infra.local_cluster import NODE_ADDRESSES, LocalCluster
from panurge.cluster.local_ray import override_environment
from panurge.data.shards.dataset import PreparedSplit
from tests.support.comparison import compute_max_difference
from tests.support.fault_injection_run import run_panurge
from tests.support.streaming import STREAMING_OVERRIDES, count_shard_fetches, track_peak_cache_size, write_long_corpus
from tests.support.trials import LocalJob

EPOCH_COUNT = 2
EFFECTIVE_BATCH = 512
UTTERANCES_PER_SHARD = 128


def train_from_s3(cluster: LocalCluster, job: LocalJob, train: PreparedSplit, cache_bytes: float) -> None:
    """Run `job` with caches of `cache_bytes`, and print each node's fetches of the shards of `train`."""
    fetch_counts = {}
    peak_sizes = {}
    with ExitStack() as stack:
        for node in NODE_ADDRESSES:
            cluster.kill_node(node)
        for node in NODE_ADDRESSES:
            proxy = count_shard_fetches(os.environ["AWS_ENDPOINT_URL"], train)
            endpoint, fetch_counts[node] = stack.enter_context(proxy)
            cluster.start_node(node, AWS_ENDPOINT_URL=endpoint, PANURGE_CACHE_GB=str(cache_bytes / 1e9))
            peak_sizes[node] = stack.enter_context(track_peak_cache_size(cluster.directory / node / "cache/panurge"))
        start_time = time.monotonic()
        run_panurge("submit", job.path)
        run_panurge("logs", "-f", job.name)
        print(f"{time.monotonic() - start_time:.0f} s")
        for node in NODE_ADDRESSES:
            fetch_rate = fetch_counts[node].total() / len(train.shard_bytes) / EPOCH_COUNT
            print(
                f"{node}: {fetch_rate:.3f} fetches per shard and epoch, at most {max(fetch_counts[node].values())} "
                f"of any shard; its cache peaked at {peak_sizes[node][0] / 1e6:.1f} MB"
            )
        print_small_cache_error(cluster, job, cache_bytes / 2)


def print_small_cache_error(cluster: LocalCluster, job: LocalJob, cache_bytes: float) -> None:
    cluster.kill_node("worker")
    cluster.start_node("worker", PANURGE_CACHE_GB=str(cache_bytes / 1e9))
    result = run_panurge("check", job.path, "sweep.seeds=[2]", "--address", cluster.address, expected_status=2)
    print(result.stdout.splitlines()[-1])


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("output_directory", metavar="OUT", type=resolve_path)
    parser.add_argument("--shards", type=int, default=512)
    arguments = parser.parse_args()
    output_directory = arguments.output_directory
    utterance_count = arguments.shards * UTTERANCES_PER_SHARD
    corpus = write_long_corpus(output_directory / "corpus", utterance_count)
    settings = STREAMING_OVERRIDES | {
        "train.effective_batch": EFFECTIVE_BATCH,
        "train.max_updates": EPOCH_COUNT * utterance_count // EFFECTIVE_BATCH,
        "cluster.micro_batch_seconds": 20,
        "cluster.workers": 2,
    }
    local_job = LocalJob(output_directory / "local", corpus, settings)
    local_job.run(worker_count=2)
    (train,) = local_job.make_plan().dataset.splits["train"].parts
    corpus_bytes = train.shard_bytes.sum()
    cache_bytes = corpus_bytes / 4
    print(
        f"{len(train.rows)} utterances in {arguments.shards} shards, {corpus_bytes / 1e6:.1f} MB; "
        f"caches of {cache_bytes / 1e6:.1f} MB"
    )

    with LocalCluster(output_directory / "cluster") as cluster, override_environment(cluster.variables):
        s3_job = LocalJob(output_directory / "remote", corpus, settings | {"storage": os.environ["PANURGE_STORAGE"]})
        train_from_s3(cluster, s3_job, train, cache_bytes)
        difference = compute_max_difference(s3_job.load_checkpoint().weights, local_job.load_checkpoint().weights)
        print(f"Largest difference of weights: {difference:g}")


if __name__ == "__main__":
    main()
