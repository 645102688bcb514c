"""Simulates how often the report's significance test separates equal configurations, and how often unequal ones."""

from functools import partial

from benchmarks.commands import make_parser
from tests.support.sweeps import simulate_significance_rate, simulate_talk_sweeps

SWEEP_COUNT = 5000
simulate_seeds = partial(simulate_significance_rate, SWEEP_COUNT)
simulate_talks = partial(simulate_talk_sweeps, SWEEP_COUNT)

CASES = {
    "2 equal": partial(simulate_seeds, [25] * 2),
    "8 equal": partial(simulate_seeds, [25] * 8),
    "2 equal, 2 seeds": partial(simulate_seeds, [25] * 2, seeds=2),
    **{
        f"equal, seed deviations {deviations}, {seeds} seeds": partial(
            simulate_seeds, [25] * len(deviations), seeds=seeds, seed_deviation=deviations
        )
        for deviations in ([3, 1], [10, 1], [3, 1, 1], [3] + [1] * 7)
        for seeds in (3, 2)
    },
    **{
        f"a gap of {gap}, {count} clusters": partial(simulate_seeds, [25, 25 + gap], cluster_count=count)
        for count in (100, 10)
        for gap in (4, 2, 1)
    },
    **{f"10 talks, deviation {deviation}": partial(simulate_talks, deviation) for deviation in (0, 1, 2, 3)},
    "5 talks, deviation 3": partial(simulate_talks, 3, talk_count=5),
    "10 unequal talks, deviation 3": partial(simulate_talks, 3, size_sigma=1),
    "5 unequal talks, deviation 3": partial(simulate_talks, 3, talk_count=5, size_sigma=1),
    "10 talks, deviation 3, utterances resampled": partial(simulate_talks, 3, resamples_talks=False),
    **{
        f"10 talks, deviation {deviation}, a gap of 4": partial(simulate_talks, deviation, gap=4)
        for deviation in (2, 3)
    },
}


def main() -> None:
    make_parser(__doc__).parse_args()
    for name, simulate in CASES.items():
        print(f"{name}: called different in {simulate():.1%} of {SWEEP_COUNT:,} sweeps", flush=True)


if __name__ == "__main__":
    main()
