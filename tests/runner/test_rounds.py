from panurge.results.leases import Driver
from panurge.results.records import write_trial
from panurge.results.store_keys import get_trial_key
from panurge.runner.rounds import run_rounds
from panurge.runner.shutdown import StopState
from tests.support.trials import LocalJob


def test_damaged_record_does_not_disable_the_budget_check(tmp_path, corpus):
    job = LocalJob(tmp_path, corpus, {"sweep.seeds": [1, 2], "sweep.max_gpu_hours": 1})
    plan = job.make_plan()
    damaged, intact = (trial.record for trial in plan.trials.values())

    def spend_budget(trial_specs, is_budget_spent):
        assert not is_budget_spent()
        job.store.write(get_trial_key(damaged.id), b'{"id": ')
        write_trial(job.store, intact.model_copy(update={"worker_seconds": {"A100": 7200}}))
        return StopState(is_requested=is_budget_spent())

    assert run_rounds(plan, Driver(job.store, job.name), spend_budget).is_out_of_budget
