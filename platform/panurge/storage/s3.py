"""The S3 store, with conditional writes and retries during an outage."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable
from email.utils import parsedate_to_datetime
from functools import cache, cached_property, wraps
from http import HTTPStatus
from pathlib import Path
from typing import Any, Concatenate, NamedTuple

import boto3
import botocore.exceptions
import botocore.session
from boto3.exceptions import Boto3Error, RetriesExceededError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, IncompleteReadError, NoCredentialsError

from panurge.storage.base import Store, StoredObject, StoreError, StoreUnavailableError, UnfinishedUpload, split_s3_uri

logger = logging.getLogger(__name__)

_ADVICE_BY_ERROR_CODE = {
    "NoSuchBucket": "Create the bucket, or check its name.",
    "InvalidAccessKeyId": "Check AWS_ACCESS_KEY_ID.",
    "SignatureDoesNotMatch": "Check AWS_SECRET_ACCESS_KEY and AWS_DEFAULT_REGION.",
    "AccessDenied": "Check that these keys may read and write the bucket.",
    "QuotaExceeded": "`panurge gc` frees space.",
}
_CONNECTION_ERRORS = (botocore.exceptions.ConnectionError, HTTPClientError, IncompleteReadError, RetriesExceededError)
_RETRYABLE_STATUS_CODES = {408, 409, 429, 500, 502, 503, 504}
# Transient errors with status 400 or 404. `upload` starts a new multipart upload when it is retried.
_RETRYABLE_ERROR_CODES = {"RequestTimeout", "IncompleteBody", "NoSuchUpload"}
_RETRY_INTERVAL_SECONDS = 1
_UPLOAD_TOKEN_KEY = "panurge-upload"


class _ErrorResponse(NamedTuple):
    """An error's HTTP status and S3 code. The server's message is omitted, since it may contain the access key."""

    status: int
    code: str


def _find_error_response(error: BaseException) -> _ErrorResponse | None:
    # boto3's transfers raise their own exception while they handle the `ClientError`.
    client_error = error if isinstance(error, ClientError) else error.__context__
    if not isinstance(client_error, ClientError):
        return None
    response = client_error.response
    return _ErrorResponse(response["ResponseMetadata"].get("HTTPStatusCode", 0), response["Error"].get("Code"))


def _translate_error(uri: str, error: Exception) -> StoreError:
    """Return the `StoreError` for `error`, with a `__cause__` that is safe to print."""
    if response := _find_error_response(error):
        is_retryable = response.status in _RETRYABLE_STATUS_CODES or response.code in _RETRYABLE_ERROR_CODES
        error_type = StoreUnavailableError if is_retryable else StoreError
        advice = _ADVICE_BY_ERROR_CODE.get(response.code, "")
        store_error = error_type(f"The store {uri} responded with the error {response.code}. {advice}".strip())
        # Tracebacks are stored with failed trials, so the cause must not hold the server's message either.
        redacted_cause = Exception(f"{type(error).__name__}: HTTP {response.status}, {response.code}")
        store_error.__cause__ = redacted_cause.with_traceback(error.__traceback__)
        return store_error
    if isinstance(error, NoCredentialsError):
        store_error = StoreError(f"No keys for {uri}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.")
    else:
        error_type = StoreUnavailableError if isinstance(error, _CONNECTION_ERRORS) else StoreError
        store_error = error_type(f"The store {uri} cannot be used: {error} Check AWS_ENDPOINT_URL.")
    store_error.__cause__ = error
    return store_error


def _with_retries[**Arguments, Result](
    method: Callable[Concatenate[S3Store, Arguments], Result],
) -> Callable[Concatenate[S3Store, Arguments], Result]:
    """Translate the errors of `method`, and retry it for the store's `retry_timeout_seconds` if they are transient."""

    @wraps(method)
    def retry_until_timeout(store: S3Store, /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        deadline = time.monotonic() + store.retry_timeout_seconds
        while True:
            try:
                return method(store, *arguments, **keywords)
            except (ClientError, Boto3Error, BotoCoreError, ValueError) as error:
                store_error = _translate_error(store.uri, error)
            if not isinstance(store_error, StoreUnavailableError) or time.monotonic() > deadline:
                raise store_error
            logger.debug("Retrying a request to %s", store.uri, exc_info=store_error)
            time.sleep(_RETRY_INTERVAL_SECONDS)

    return retry_until_timeout


class S3Store(Store):
    """A store under the prefix `uri` of a bucket. Its endpoint and credentials are boto3's usual ones."""

    def __init__(self, uri: str, retry_timeout_seconds: float = 0) -> None:
        self.uri = uri
        self.retry_timeout_seconds = retry_timeout_seconds
        self.bucket, root_prefix = split_s3_uri(uri)
        self.prefix = f"{root_prefix}/" if root_prefix else ""
        self.client = self._create_client()
        self._supports_conditional_writes = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the URI and the timeout, never the credentials."""
        return get_shared_s3_store, (self.uri, self.retry_timeout_seconds)

    @_with_retries
    def read(self, key: str) -> bytes | None:
        try:
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + key)["Body"].read()
        except self.client.exceptions.NoSuchKey:
            return None

    @_with_retries
    def read_range(self, key: str, start: int, size: int) -> bytes | None:
        byte_range = f"bytes={start}-{start + size - 1}"
        try:
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + key, Range=byte_range)["Body"].read()
        except ClientError as error:
            code = error.response["Error"].get("Code")
            if code == "NoSuchKey":
                return None
            if code == "InvalidRange":
                return b""
            raise

    @_with_retries
    def read_size_and_etag(self, key: str) -> tuple[int, str] | None:
        """Return the size in bytes and the ETag of `key`, or None if it does not exist."""
        response = self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix + key, MaxKeys=1)
        for item in response.get("Contents", []):
            if item["Key"] == self.prefix + key:
                return item["Size"], item.get("ETag", "")
        return None

    @_with_retries
    def write(self, key: str, data: bytes) -> None:
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data)

    @_with_retries
    def create(self, key: str, data: bytes) -> bool:
        # The first read covers a server that ignores the condition, and the second a response that was lost.
        if self.read(key) is not None:
            return False
        self._write_if_absent(
            lambda client: client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data), key
        )
        return self.read(key) == data

    @_with_retries
    def download(self, key: str, path: Path) -> bool:
        try:
            self.client.download_file(self.bucket, self.prefix + key, str(path))
        except ClientError as error:
            if error.response["Error"].get("Code") in ("404", "NoSuchKey"):
                return False
            raise
        return True

    def upload(self, path: Path, key: str, replace: bool = True) -> bool:
        return self._upload_with_token(path, key, replace, uuid.uuid4().hex)

    @_with_retries
    def list_children(self, prefix: str) -> tuple[list[str], list[str]]:
        """Return the names of the objects, and of the subdirectories, that are directly under `prefix`."""
        file_names = []
        directory_names = []
        for page in self._paginate_objects(prefix, Delimiter="/"):
            file_names += [item["Key"].rpartition("/")[2] for item in page.get("Contents", [])]
            directory_names += [item["Prefix"].split("/")[-2] for item in page.get("CommonPrefixes", [])]
        return file_names, directory_names

    @_with_retries
    def list_objects(self, prefix: str) -> list[StoredObject]:
        objects = []
        for page in self._paginate_objects(prefix):
            server_time = parsedate_to_datetime(page["ResponseMetadata"]["HTTPHeaders"]["date"])
            for item in page.get("Contents", []):
                key = item["Key"].removeprefix(self.prefix)
                age_seconds = (server_time - item["LastModified"]).total_seconds()
                objects.append(StoredObject(key, item["Size"], age_seconds, item.get("ETag", "")))
        return sorted(objects, key=lambda stored: stored.key)

    @_with_retries
    def delete(self, key: str) -> None:
        # Keys are deleted one at a time: a bulk delete always carries a checksum header, which OVH rejects.
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    @_with_retries
    def list_unfinished_uploads(self, prefix: str) -> list[UnfinishedUpload]:
        # MinIO treats `Prefix` as an exact key, and without it also lists other buckets' uploads. So the keys come
        # from a listing without a prefix, and the uploads from a listing of each key.
        full_prefix = self._get_full_prefix(prefix)
        full_keys = {item["Key"] for item in self._list_uploads() if item["Key"].startswith(full_prefix)}
        return [
            UnfinishedUpload(full_key.removeprefix(self.prefix), item["UploadId"])
            for full_key in sorted(full_keys)
            for item in self._list_uploads(Prefix=full_key)
            if item["Key"] == full_key
        ]

    @_with_retries
    def abort_upload(self, upload: UnfinishedUpload) -> None:
        try:
            self.client.abort_multipart_upload(Bucket=self.bucket, Key=self.prefix + upload.key, UploadId=upload.handle)
        except self.client.exceptions.NoSuchUpload:
            logger.debug("The upload of %s/%s has already ended", self.uri, upload.key)

    @_with_retries
    def _create_client(self) -> Any:
        config = Config(
            # OVH rejects the checksums that boto3 sends by default. Manifests hold Panurge's own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            retries={"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 6))},
            connect_timeout=10,
            max_pool_connections=32,
        )
        session = botocore.session.get_session()
        # Without credentials, boto3 would query the instance metadata service. The user must opt in to that.
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            session.get_component("credential_provider").remove("iam-role")
        return boto3.Session(botocore_session=session).client("s3", config=config)

    @cached_property
    def _conditional_client(self) -> Any:
        """A client that adds `If-None-Match` to the last request of each write: boto3's transfers cannot pass it."""
        client = self._create_client()
        for operation in ("PutObject", "CompleteMultipartUpload"):
            event = f"before-parameter-build.s3.{operation}"
            client.meta.events.register(event, lambda params, **_: params.update(IfNoneMatch="*"))
        return client

    def _write_if_absent(self, write: Callable[[Any], Any], key: str) -> bool:
        """Call `write` with a client, and return True, unless `key` exists."""
        if self._supports_conditional_writes:
            try:
                write(self._conditional_client)
                return True
            except (ClientError, Boto3Error) as error:
                response = _find_error_response(error)
                status = response.status if response else None
                if status == HTTPStatus.PRECONDITION_FAILED:
                    return False
                if status != HTTPStatus.NOT_IMPLEMENTED:
                    raise
                logger.debug("%s does not support conditional writes", self.uri)
                self._supports_conditional_writes = False
        if self.read_size_and_etag(key):
            return False
        write(self.client)
        return True

    @_with_retries
    def _upload_with_token(self, path: Path, key: str, replace: bool, token: str) -> bool:
        """Upload `path` with `token` in its metadata, which identifies a write whose response was lost.

        The retry of such a write fails: with NoSuchUpload if it completes a multipart upload, with 412 if conditional.
        """

        def upload_file(client: Any) -> None:
            extra_arguments = {"Metadata": {_UPLOAD_TOKEN_KEY: token}}
            client.upload_file(str(path), self.bucket, self.prefix + key, extra_arguments)

        try:
            if not replace:
                return self._write_if_absent(upload_file, key) or self._read_upload_token(key) == token
            upload_file(self.client)
        except (ClientError, Boto3Error) as error:
            is_unknown_upload = _find_error_response(error) == (HTTPStatus.NOT_FOUND, "NoSuchUpload")
            if not is_unknown_upload or self._read_upload_token(key) != token:
                raise
        return True

    def _read_upload_token(self, key: str) -> str | None:
        try:
            metadata = self.client.head_object(Bucket=self.bucket, Key=self.prefix + key)["Metadata"]
        except ClientError as error:
            if error.response["ResponseMetadata"].get("HTTPStatusCode") == HTTPStatus.NOT_FOUND:
                return None
            raise
        # Servers differ in the case of the header names that they return.
        return {name.lower(): value for name, value in metadata.items()}.get(_UPLOAD_TOKEN_KEY)

    def _get_full_prefix(self, prefix: str) -> str:
        return f"{self.prefix}{prefix}/" if prefix else self.prefix

    def _paginate_objects(self, prefix: str, **options: str) -> Iterable[dict[str, Any]]:
        paginator = self.client.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=self.bucket, Prefix=self._get_full_prefix(prefix), **options)

    def _list_uploads(self, **options: str) -> list[dict[str, Any]]:
        pages = self.client.get_paginator("list_multipart_uploads").paginate(Bucket=self.bucket, **options)
        return [item for page in pages for item in page.get("Uploads", [])]


def get_shared_s3_store(uri: str, retry_timeout_seconds: float = 0) -> S3Store:
    """Return this process's store for `uri`, since creating a client takes longer than a request."""
    aws_variables = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _get_cached_store(uri, retry_timeout_seconds, aws_variables)


@cache
def _get_cached_store(uri: str, retry_timeout_seconds: float, _aws_variables: tuple[tuple[str, str], ...]) -> S3Store:
    """`_aws_variables` is part of the cache key, so that a changed endpoint or credential gives a new client."""
    return S3Store(uri, retry_timeout_seconds)
