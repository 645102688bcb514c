import pytest

from panurge.results.records import write_trial
from panurge.results.store_keys import get_trial_key
from panurge.runner.progress import format_progress_line, format_progress_table, show_live_progress
from tests.support.trials import LocalJob


@pytest.mark.parametrize(("metric", "metric_name"), [("bleu", "BLEU"), ("chrf", "chrF")])
def test_progress_names_the_metric_of_the_dev_score(tmp_path, corpus, metric, metric_name):
    (trial,) = LocalJob(tmp_path, corpus, {"train.select_by": metric}).make_plan().trials.values()
    record = trial.record.model_copy(update={"activity": "training", "workers": 2, "updates": 3, "greedy_dev": 93.7})
    expected_end = f"training on 2 workers, update 3/4, loss -, best dev {metric_name} (greedy) 93.7"
    assert format_progress_line(record).endswith(expected_end)
    header, row = format_progress_table([record]).splitlines()
    assert header.endswith(f"best dev {metric_name} (greedy)")
    assert row.endswith("93.7")


def test_damaged_record_does_not_hide_the_progress_of_other_trials(tmp_path, corpus, capsys):
    job = LocalJob(tmp_path, corpus, {"sweep.seeds": [1, 2]})
    damaged, intact = (trial.record for trial in job.make_plan().trials.values())
    job.store.write(get_trial_key(damaged.id), b'{"id": ')
    write_trial(job.store, intact.model_copy(update={"activity": "scoring"}))
    with show_live_progress(job.storage, [damaged.id, intact.id]):
        pass
    assert f"{intact.id} seed 2: scoring" in capsys.readouterr().err
