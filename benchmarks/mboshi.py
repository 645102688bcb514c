"""Computes a Mboshi job's BLEU as ESPnet's recipe would, and on the sentences whose French is not in training."""

import statistics
from collections import defaultdict

import regex

from benchmarks.commands import make_parser
from panurge.data.registry import read_corpus
from panurge.results.metrics import compute_scores
from panurge.results.ranking import make_report
from panurge.results.records import read_job
from panurge.results.sentence_counts import read_lines
from panurge.storage import open_store


def normalize_like_espnet(text: str) -> str:
    """Join each elided word to the next one, and delete all punctuation but apostrophes."""
    joined = regex.sub(r"(?<=\p{L}') (?=\p{L})", "", text)
    return " ".join(regex.sub(r"(?!')\p{P}", "", joined).split())


def compute_bleu(hypotheses: list[str], references: list[str]) -> float:
    return compute_scores(hypotheses, references, ["bleu"], "").scores["bleu"]


def compute_bleu_variants(hypotheses: list[str], references: list[str], training_texts: set[str]) -> dict[str, float]:
    """Return BLEU under each way of counting, by its description."""
    unseen_rows = [row for row, reference in enumerate(references) if reference not in training_texts]
    return {
        "unnormalized": compute_bleu(hypotheses, references),
        "as ESPnet counts": compute_bleu(
            list(map(normalize_like_espnet, hypotheses)), list(map(normalize_like_espnet, references))
        ),
        f"the {len(unseen_rows)} unseen sentences": compute_bleu(
            [hypotheses[row] for row in unseen_rows], [references[row] for row in unseen_rows]
        ),
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("job_name", metavar="NAME")
    parser.add_argument("corpus", metavar="MBOSHI")
    parser.add_argument("split", choices=["dev", "test"], nargs="?", default="test")
    arguments = parser.parse_args()
    store = open_store(None)
    training_texts = {utterance.translation for utterance in read_corpus(arguments.corpus).splits["train"]}
    for row in make_report(store, read_job(store, arguments.job_name)).configurations:
        scores_by_variant = defaultdict(list)
        for trial in row.scored_trials:
            hypotheses = read_lines(store, trial.id, row.protocol, f"{arguments.split}.hyp")
            references = read_lines(store, trial.id, row.protocol, f"{arguments.split}.ref")
            for variant, score in compute_bleu_variants(hypotheses, references, training_texts).items():
                scores_by_variant[variant].append(score)
        print(row.label)
        for variant, scores in scores_by_variant.items():
            seed_scores = ", ".join(f"{score:.2f}" for score in scores)
            print(f"  {arguments.split} BLEU, {variant}: {statistics.fmean(scores):.2f} ({seed_scores})")


if __name__ == "__main__":
    main()
