import shutil

import pytest
from typer.testing import CliRunner

from panurge.artifacts import garbage_collection
from panurge.artifacts.export import export_model
from panurge.artifacts.garbage_collection import StoreInventory, execute_deletion_plan, plan_removal, sum_size_bytes
from panurge.artifacts.listing import format_job_listing, format_trial_listing
from panurge.artifacts.selection import resolve_init_from, select_trial
from panurge.cli.main import app
from panurge.planning.input_staging import upload_input
from panurge.results.leases import Driver
from panurge.results.records import get_last_checkpoint_update, read_trial
from panurge.storage.local import DirectoryStore
from panurge.storage.manifest import download_verified
from panurge_models.errors import InputError
from tests.support import faults
from tests.support.trials import LocalJob

pytestmark = pytest.mark.slow

UNUSED_DIGEST = "0123456789abcdef"


@pytest.fixture(scope="module")
def original_job(tmp_path_factory, corpus, encoder):
    """A job of two seeds and two stages on a local encoder. Its store also has another job's killed trial."""
    directory = tmp_path_factory.mktemp("original")
    settings = {"model.encoder": encoder(), "train.freeze_encoder_updates": "always", "train.eval_every_updates": 2}
    killed_job = LocalJob(directory, corpus, settings | {"name": "killed", "sweep.seeds": [3]})
    killed_job.run(worker_setup=faults.kill_before_update(3))
    job = LocalJob(directory, corpus, settings | {"sweep.seeds": [1, 2], "stages": {"first": {}, "second": {}}})
    job.run(worker_setup=faults.stub_dev_scores({2: 9, 4: 1}))
    job.store.write(f"inputs/{UNUSED_DIGEST}/00000.npy", b"a shard")
    job.store.write("inputs/my notes/keep.txt", b"a user's file")
    (directory / f"runs/trials/{job.trial_id}/.curves.json.{'0' * 32}.partial").write_bytes(b"an abandoned upload")
    return job


@pytest.fixture
def job(original_job, tmp_path, corpus):
    """A copy of `original_job` and its store."""
    shutil.copytree(original_job.storage, tmp_path / "runs")
    job = LocalJob(tmp_path, corpus)
    shutil.copyfile(original_job.path, job.path)
    return job


def read_all_files(job):
    return {path: path.read_bytes() for path in job.store.root.rglob("*") if path.is_file()}


def read_scores(job):
    return [(trial.id, trial.status, trial.scores) for trial in job.read_report().trials]


def list_trials_with_weights(job):
    return {
        trial_id for trial_id in StoreInventory(job.store).trials if get_last_checkpoint_update(job.store, trial_id)
    }


def plan_garbage_collection(store, include_losers=False):
    return StoreInventory(store).plan_garbage_collection(include_losers)


def invoke_cli(job, *arguments, stdin=""):
    return CliRunner().invoke(app, [*map(str, arguments), "--storage", job.storage], input=stdin)


def run_cli(job, *arguments):
    """Run a command that must succeed, and return its result."""
    result = invoke_cli(job, *arguments)
    assert result.exit_code == 0, (arguments, result.output, result.exception)
    return result


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.mark.parametrize("answer", ["n\n", "y\n", ""])
@pytest.mark.parametrize("arguments", [["rm", "tones", "--scores"], ["gc"]])
def test_without_a_terminal_nothing_is_deleted_without_yes(job, arguments, answer):
    expected_files = read_all_files(job)
    error = invoke_cli(job, *arguments, stdin=answer).exception
    assert isinstance(error, InputError)
    assert "--yes" in str(error)
    assert read_all_files(job) == expected_files


@pytest.mark.parametrize("pattern", ["trial.json", "scores/*/scores.json"])
def test_a_truncated_record_is_reported_and_blocks_no_command(job, tmp_path, pattern):
    damaged_id, intact_id = (trial.id for trial in job.read_report().trials)
    (path,) = job.store.root.glob(f"trials/{damaged_id}/{pattern}")
    truncate_file(path)
    report_options = ["--html", tmp_path / "page.html", "--tensorboard", tmp_path / "curves"]
    for arguments in (["ls"], ["report", "tones", *report_options], ["gc", "--losers", "-y"], ["rm", "killed", "-y"]):
        assert f"{path} is damaged" in run_cli(job, *arguments).output, arguments

    report = job.read_report()
    assert report.best_trial == intact_id
    assert report.verdict.startswith("Provisional (of 2 trials, 1 damaged)")
    assert not list(job.store.root.glob(f"trials/{intact_id}/checkpoints/*/optimizer.*"))
    assert get_last_checkpoint_update(job.store, damaged_id)
    with pytest.raises(InputError, match="best trial of tones is not known"):
        resolve_init_from("tones", job.storage)

    run_cli(job, "rm", "tones", "--trial", damaged_id, "--scores", "-y")
    assert not job.store.list_keys(f"trials/{damaged_id}")
    assert job.make_plan().trials[damaged_id].state == "new"


def test_what_a_damaged_trial_may_need_is_kept_so_that_it_can_be_restored(job, tmp_path):
    record = job.read_record()
    path = job.store.root / f"trials/{record.id}/trial.json"
    intact_bytes = path.read_bytes()
    truncate_file(path)
    listing_line = next(line for line in format_trial_listing(job.store, "tones").splitlines() if record.id in line)
    assert "damaged" in listing_line
    run_cli(job, "rm", "tones", "killed", "-y")
    run_cli(job, "gc", "-y")

    path.write_bytes(intact_bytes)
    assert {record.id, record.follows} <= list_trials_with_weights(job)
    export_model(job.store, select_trial(job.store, job.name, record.id), tmp_path / "model")
    assert list((tmp_path / "model/lineage").iterdir())


def test_truncated_curves_are_reported_and_do_not_block_the_html_report(job, tmp_path, caplog):
    path = job.store.root / f"trials/{job.trial_id}/curves.json"
    truncate_file(path)
    run_cli(job, "report", "tones", "--html", tmp_path / "page.html")
    assert f"{path} is damaged" in caplog.text


def test_a_truncated_job_record_is_reported_and_blocks_no_command(job):
    path = job.store.root / "jobs/killed.json"
    truncate_file(path)
    expected_ids = list_trials_with_weights(job)
    for arguments in (["ls"], ["gc", "-y"], ["rm", "tones", "-y"], ["rm", "killed", "--scores", "-y"]):
        assert f"{path} is damaged" in run_cli(job, *arguments).output, arguments
    assert list_trials_with_weights(job) == expected_ids
    assert not path.exists()


def test_a_truncated_driver_record_blocks_no_command(job):
    job.store.write("drivers/crashed.json", b'{"id": "cra')
    assert invoke_cli(job, "ls").exit_code == 0
    assert invoke_cli(job, "gc", "-y").exit_code == 0


def test_a_dry_run_changes_nothing_and_lists_what_the_real_run_deletes(job):
    expected_files = read_all_files(job)
    dry_run_output = run_cli(job, "gc", "--dry-run").stdout
    assert read_all_files(job) == expected_files
    for description in ("optimizer state", "checkpoint 4", "unused input", "abandoned upload"):
        assert description in dry_run_output
    assert run_cli(job, "gc", "--yes").stdout == dry_run_output.replace("Would free", "Freed")
    assert run_cli(job, "gc").stdout == "Nothing to free.\n"


def test_gc_keeps_every_score_model_and_unfinished_trial(job, tmp_path):
    expected_scores = read_scores(job)
    original_bytes = sum_size_bytes(job.store.list_objects("trials"))
    execute_deletion_plan(job.store, plan_garbage_collection(job.store))
    assert read_scores(job) == expected_scores
    assert sum_size_bytes(job.store.list_objects("trials")) < original_bytes / 2
    assert len(list(job.store.root.rglob("optimizer.*"))) == 1
    assert job.store.read("inputs/my notes/keep.txt")

    for trial_id in job.make_plan().trials:
        export_model(job.store, select_trial(job.store, job.name, trial_id), tmp_path / trial_id)
    # A worker that repeated an update would be killed.
    assert job.run("decode.beam_size=3", worker_setup=faults.kill_before_update(1)) == [0, 0]
    assert job.run("name=killed", "stages=null", "sweep.seeds=[3]", worker_setup=faults.kill_before_update(2)) == [0]


def test_deleting_losers_keeps_the_best_trial_and_the_stage_that_it_follows(job):
    expected_scores = read_scores(job)
    best = read_trial(job.store, job.read_report().best_trial)
    killed_ids = list_trials_with_weights(job) - set(job.make_plan().trials)
    assert f"Spared {best.follows}: {best.id} starts from it." in run_cli(job, "gc", "--losers", "--yes").stdout
    assert list_trials_with_weights(job) == {best.id, best.follows, *killed_ids}
    assert read_scores(job) == expected_scores
    assert job.run() == []

    loser_id = next(trial.id for trial in job.read_report().trials if trial.id != best.id)
    with pytest.raises(InputError, match=f"weights of {loser_id} were freed"):
        select_trial(job.store, job.name, loser_id)
    with pytest.raises(InputError, match=f"weights of {loser_id} were freed"):
        job.make_plan("decode.beam_size=3")
    assert "(scores only)" in format_trial_listing(job.store, job.name)


def test_rm_keeps_scores_by_default_and_a_deleted_job_trains_again(job):
    expected_scores = read_scores(job)
    run_cli(job, "rm", "tones", "--yes")
    assert len(list_trials_with_weights(job)) == 1
    assert read_scores(job) == expected_scores

    run_cli(job, "rm", "tones", "--scores", "-y")
    assert "tones" not in format_job_listing(job.store)
    assert len(list(job.store.root.glob("trials/*/trial.json"))) == 1
    job.run("sweep.seeds=[1]")
    assert job.read_report().succeeded


def test_a_trial_that_another_job_shares_or_starts_from_is_kept(job):
    shared_trial, initial_trial = job.read_report().trials
    job.run("name=copy", f"sweep.seeds=[{shared_trial.seed}]")
    job.run("name=next", "stages=null", "sweep.seeds=[1]", f"model.init_from={initial_trial.id}", "model.encoder=null")
    inventory = StoreInventory(job.store)
    plan = plan_removal(inventory, [job.name], [], losers=False, with_scores=True)
    assert plan.retention_reasons[shared_trial.id] == "the job copy has it too"
    assert plan.retention_reasons[initial_trial.id] == "the job next starts from it"
    assert job.name in plan.retention_reasons
    assert len(plan.retention_reasons) == 5
    assert not plan.items
    assert not plan_removal(inventory, [job.name, "copy", "next"], [], losers=False, with_scores=True).retention_reasons


def test_a_trial_is_a_loser_only_in_a_complete_ranking_that_includes_it(job):
    job.run("sweep.seeds=[7]", "stages=null")
    assert not StoreInventory(job.store).plan_loser_removal([job.name]).items

    job.run("sweep.seeds=[1, 2, 8]", retry_failures=True, worker_setup=faults.raise_at_update(1, KeyError()))
    plan = StoreInventory(job.store).plan_loser_removal([job.name])
    assert not plan.items
    assert plan.retention_reasons == {job.name: "its ranking is incomplete"}


def test_what_a_running_job_uses_is_kept_even_if_it_starts_after_the_plan(job):
    plan = plan_removal(StoreInventory(job.store), [job.name], [], losers=False, with_scores=False)
    expected_ids = list_trials_with_weights(job)
    assert "1 interrupted" in format_job_listing(job.store)
    with Driver(job.store, job.name).run_heartbeat() as driver:
        assert execute_deletion_plan(job.store, plan) == []
        assert plan_garbage_collection(job.store, include_losers=True).items == []
        driver.write_heartbeat(trials=[job.trial_id], inputs=[UNUSED_DIGEST])
        prefixes = {item.prefix for item in plan_garbage_collection(job.store).items}
    assert len(prefixes) == 3
    assert f"trials/{job.trial_id}" not in prefixes
    assert list_trials_with_weights(job) == expected_ids


def test_gc_stops_deleting_an_input_when_a_job_starts_and_uploads_it_again(tmp_path, monkeypatch):
    store = DirectoryStore(tmp_path / "store")
    files = {name: tmp_path / name for name in ("first", "second")}
    for path in files.values():
        path.write_text(path.name)
    upload_input(store, UNUSED_DIGEST, files)
    plan = plan_garbage_collection(store)
    delete = store.delete

    def delete_then_start_job(key):
        delete(key)
        if key.endswith("manifest.json"):
            Driver(store, "new job").write_heartbeat()
            upload_input(store, UNUSED_DIGEST, files)

    monkeypatch.setattr(store, "delete", delete_then_start_job)
    monkeypatch.setattr(garbage_collection, "_DRIVER_CHECK_INTERVAL_SECONDS", 0)
    assert execute_deletion_plan(store, plan) == []
    assert download_verified(store, f"inputs/{UNUSED_DIGEST}", tmp_path / "download").keys() == files.keys()
