"""A SeaweedFS server with one bucket, on loopback."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

BUCKET = "speech"
_REGION = "us-east-1"
_START_TIMEOUT_SECONDS = 90
_PORT_OPTIONS = [
    f"{service}.port{suffix}" for service in ("s3", "master", "volume", "filer") for suffix in ("", ".grpc")
]


def find_free_ports(count: int) -> list[int]:
    """Return `count` distinct loopback ports that are free now."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


class Seaweed:
    """Serves `directory` to one access key. `variables` has the environment variables that a client needs."""

    def __init__(self, directory: Path, key: str, secret: str) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        identity = {"name": "panurge", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
        (directory / "identities.json").write_text(json.dumps({"identities": [identity]}))
        self._ports = dict(zip(_PORT_OPTIONS, find_free_ports(len(_PORT_OPTIONS)), strict=True))
        endpoint_url = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.variables = {
            "AWS_ENDPOINT_URL": endpoint_url,
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
        }
        self.client = boto3.client(
            "s3",
            _REGION,
            endpoint_url=endpoint_url,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=Config(retries={"max_attempts": 0}),
        )
        self._server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the server and create the bucket. After `kill`, it restarts with the same ports and data."""
        command = [
            shutil.which("weed") or str(Path(sys.prefix) / "seaweedfs/bin/weed"),
            *["server", f"-dir={self.directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"],
            *["-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=0", "-volume.preStopSeconds=0"],
            *["-s3", "-s3.port.iceberg=0", f"-s3.config={self.directory}/identities.json"],
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        with (self.directory / "log").open("a") as log:
            self._server = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.directory, start_new_session=True)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while True:
            try:
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                return
            except (BotoCoreError, ClientError) as error:
                if self._server.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"SeaweedFS did not start: see {self.directory / 'log'}") from error
                time.sleep(0.3)

    def kill(self) -> None:
        if self._server:
            self._server.kill()
            self._server.wait()
