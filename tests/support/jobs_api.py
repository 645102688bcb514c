"""A stand-in for Ray's Jobs API, for tests of what is submitted and of how its state is reported."""

import shlex
from dataclasses import replace
from datetime import datetime

from panurge.cluster.jobs_api import Submission
from panurge.results.leases import Driver
from panurge.storage import open_store


class RecordingJobsApi:
    """Accepts a submission and writes its driver's first heartbeat, but runs nothing."""

    log = ""

    def submit(self, submission_id, name, command, metadata):
        self.drive_arguments = shlex.split(command)[-3:]
        self.submission = Submission(submission_id, name, "running", datetime.now(), metadata, None)
        Driver(open_store(metadata["storage"]), name, metadata["driver"]).write_heartbeat()

    def end_submission(self, state, exit_status):
        self.submission = replace(self.submission, state=state, exit_status=exit_status)

    def list_submissions(self, name=None):
        return [self.submission]

    def read_logs(self, submission):
        return self.log
