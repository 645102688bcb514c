"""The S3 store under faults. A proxy injects the responses of other servers that SeaweedFS does not give."""

import os
import traceback
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import pytest

from panurge.storage import open_store
from panurge.storage.base import StoreError, StoreUnavailableError
from panurge.storage.manifest import delete_prefix, download_verified, upload_with_manifest
from tests.support.s3 import (
    ACCESS_KEY_ID,
    SECRET_ACCESS_KEY,
    Response,
    create_error_response,
    reject_checksum_headers,
    run_proxy,
)

pytestmark = pytest.mark.slow

MULTIPART_BYTES = 9 << 20


@pytest.fixture
def use_proxy(s3, monkeypatch):
    """A function that routes the stores that are opened later through a proxy with the given `intercept`."""
    with ExitStack() as stack:

        def start_proxy(intercept, max_attempts=2):
            endpoint = stack.enter_context(run_proxy(os.environ["AWS_ENDPOINT_URL"], intercept))
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
            monkeypatch.setenv("AWS_MAX_ATTEMPTS", str(max_attempts))

        yield start_proxy


def write_random_file(path, size_bytes):
    path.write_bytes(os.urandom(size_bytes))
    return path


def is_multipart_completion(method, path):
    return method == "POST" and "uploadId=" in path


def test_an_outage_is_retried_until_the_timeout_and_a_rejection_is_not(s3, use_proxy):
    statuses = [403, *[503] * 4, None, 503, 503]
    use_proxy(lambda *_: statuses.pop(0))
    with pytest.raises(StoreError, match="403"):
        open_store(s3, retry_timeout_seconds=60).write("a", b"a")
    open_store(s3, retry_timeout_seconds=60).write("a", b"a")
    with pytest.raises(StoreUnavailableError):
        open_store(s3).write("a", b"a")


def test_request_timeout_counts_as_an_outage(s3, use_proxy):
    responses = [create_error_response(400, "RequestTimeout")] * 4
    use_proxy(lambda *_: responses.pop() if responses else None)
    with pytest.raises(StoreUnavailableError, match="RequestTimeout"):
        open_store(s3).write("key", b"data")
    open_store(s3, retry_timeout_seconds=60).write("key", b"data")
    assert open_store(s3).read("key") == b"data"


@pytest.mark.parametrize("replace", [True, False])
def test_a_multipart_upload_succeeds_if_the_response_to_its_completion_is_lost(s3, use_proxy, tmp_path, replace):
    path = write_random_file(tmp_path / "file", MULTIPART_BYTES)
    responses = [Response(503, is_forwarded=True), create_error_response(404, "NoSuchUpload")]
    use_proxy(lambda method, url, _: responses.pop(0) if is_multipart_completion(method, url) else None)
    assert open_store(s3).upload(path, "key", replace)
    assert not responses
    assert open_store(s3).read("key") == path.read_bytes()


def test_a_conditional_upload_recognizes_its_own_write_and_no_other(s3, use_proxy, tmp_path):
    path = write_random_file(tmp_path / "file", 10)
    responses = [Response(503, is_forwarded=True)]
    use_proxy(lambda *_: responses.pop() if responses else None)
    assert open_store(s3).upload(path, "key", replace=False)
    assert not open_store(s3).upload(path, "key", replace=False)


@pytest.mark.parametrize("has_older_object", [True, False])
def test_a_multipart_upload_that_the_server_dropped_is_restarted(s3, use_proxy, tmp_path, has_older_object):
    if has_older_object:
        open_store(s3).upload(write_random_file(tmp_path / "older", 10), "key")
    path = write_random_file(tmp_path / "file", MULTIPART_BYTES)
    responses = [create_error_response(404, "NoSuchUpload")]
    use_proxy(lambda method, url, _: responses.pop() if responses and is_multipart_completion(method, url) else None)
    assert open_store(s3, retry_timeout_seconds=60).upload(path, "key")
    assert open_store(s3).read("key") == path.read_bytes()


def hide_uploads_under_prefix(method, path, headers):
    """Behave like MinIO, which lists uploads by a prefix only if that is a complete key."""
    query = parse_qs(urlsplit(path).query, keep_blank_values=True)
    is_prefix_listing = "uploads" in query and query.get("prefix", [""])[0].endswith("/")
    return Response(200, b"<ListMultipartUploadsResult/>") if is_prefix_listing else None


def test_unfinished_uploads_are_found_without_prefix_listing_and_only_under_the_prefix(s3, use_proxy):
    use_proxy(hide_uploads_under_prefix)
    store = open_store(s3)
    for key in (f"{store.prefix}trials/a", f"{store.prefix}trials-2/b", f"other-{store.prefix}trials/c"):
        store.client.create_multipart_upload(Bucket=store.bucket, Key=key)
    (upload,) = store.list_unfinished_uploads("trials")
    assert upload.key == "trials/a"
    store.abort_upload(upload)
    assert not store.list_unfinished_uploads("trials")


def make_first_attempt_rejecter():
    seen_requests = set()

    def reject_first_attempt(method, path, headers):
        is_first_attempt = (method, path) not in seen_requests
        seen_requests.add((method, path))
        return 503 if is_first_attempt else None

    return reject_first_attempt


def reject_conditional_writes(method, path, headers):
    return 501 if "If-None-Match" in headers else None


@pytest.mark.parametrize(
    "intercept",
    [reject_checksum_headers, make_first_attempt_rejecter(), reject_conditional_writes],
    ids=["no checksums", "503", "no conditions"],
)
def test_uploads_and_deletions_work_on_a_limited_server(s3, use_proxy, tmp_path, intercept):
    files = {
        "large": write_random_file(tmp_path / "large", MULTIPART_BYTES),
        "small": write_random_file(tmp_path / "small", 5),
    }
    use_proxy(intercept, max_attempts=6)
    store = open_store(s3)
    assert upload_with_manifest(store, "a", files, replace=False)
    assert not store.create("a/small", b"other")
    download_verified(store, "a", tmp_path / "download")
    assert (tmp_path / "download/large").read_bytes() == files["large"].read_bytes()
    delete_prefix(store, "a")
    assert store.list_keys("a") == []


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "AWS_SECRET_ACCESS_KEY"),
        ({"AWS_ACCESS_KEY_ID": ACCESS_KEY_ID + "X"}, "AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "No keys"),
        ({"AWS_ENDPOINT_URL": "no-scheme"}, "AWS_ENDPOINT_URL"),
    ],
)
def test_a_configuration_error_names_the_variable_and_no_credential(s3, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StoreError, match=message) as raised:
        open_store(s3).check_writable()
    assert ACCESS_KEY_ID not in str(raised.value)
    assert SECRET_ACCESS_KEY not in str(raised.value)


def test_a_traceback_has_the_cause_but_not_an_access_key_from_the_servers_message(s3, use_proxy):
    use_proxy(lambda *_: create_error_response(403, "InvalidAccessKeyId", f"Unknown key {ACCESS_KEY_ID}"))
    with pytest.raises(StoreError) as raised:
        open_store(s3).write("key", b"data")
    formatted = "".join(traceback.format_exception(raised.value))
    assert "HTTP 403, InvalidAccessKeyId" in formatted
    assert ACCESS_KEY_ID not in formatted


def test_missing_credentials_cause_no_request_to_the_metadata_service(s3, monkeypatch):
    requests = []

    def record_request(*request):
        requests.append(request)
        return 404

    with run_proxy("", record_request) as mock_endpoint:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock_endpoint)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
            monkeypatch.delenv(name)
        with pytest.raises(StoreError, match="No keys"):
            open_store(s3).check_writable()
    assert not requests
