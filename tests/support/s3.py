"""A real S3 server, and a proxy that injects faults into its responses."""

import http.client
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from infra.seaweed import Seaweed

ACCESS_KEY_ID = "DUMMYKEYID4417"
SECRET_ACCESS_KEY = "dummy-secret-9f3a61c2"


@contextmanager
def run_seaweedfs(directory):
    """Run a server with one bucket, and yield the AWS environment variables that select it."""
    server = Seaweed(directory, ACCESS_KEY_ID, SECRET_ACCESS_KEY)
    try:
        server.start()
        yield server.variables
    finally:
        server.kill()


class Response(NamedTuple):
    """A response for the proxy to inject."""

    status: int
    body: bytes = b""
    is_forwarded: bool = False
    """Whether the server still executes the request, whose own response is then lost."""


def create_error_response(status, code, message=""):
    return Response(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())


@contextmanager
def run_proxy(endpoint, intercept):
    """Run a proxy for `endpoint`, and yield its own endpoint.

    `intercept(method, path, headers)` returns a `Response` or an HTTP status to inject, or None to forward the request.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def handle_request(self):
            request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            injected = intercept(self.command, self.path, self.headers)
            if not injected:
                self.send_reply(*self.forward_request(request_body))
                return
            if not isinstance(injected, Response):
                injected = Response(injected)
            if injected.is_forwarded:
                self.forward_request(request_body)
            self.send_reply(injected.status, [("Content-Length", str(len(injected.body)))], injected.body)

        def forward_request(self, request_body):
            with closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, request_body, dict(self.headers))
                response = connection.getresponse()
                body = response.read()
            headers = [(name, value) for name, value in response.getheaders() if name.lower() != "transfer-encoding"]
            if response.getheader("Content-Length") is None:
                headers.append(("Content-Length", str(len(body))))
            return response.status, headers, body

        def send_reply(self, status, headers, body):
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = handle_request

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reject_checksum_headers(method, path, headers):
    """An `intercept` function that behaves like OVH's S3."""
    prefixes = ("x-amz-checksum", "x-amz-sdk-checksum", "x-amz-trailer")
    return 400 if any(name.lower().startswith(prefixes) for name in headers) else None
