"""Servers on loopback: HTTP that can misbehave, and S3."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

KEYS = {"AWS_ACCESS_KEY_ID": "dummy-key", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
WEED = [
    *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"),
    *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.volumeSizeLimitMB=64"),
]


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        time.sleep(server.delay)
        fault, path = server.fault(self), self.translate_path(self.path)
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault == "drop":
            self.close_connection = True
        elif os.path.isfile(path):
            self.send_file(path, cut=fault == "cut")
        else:
            super().do_GET()

    def send_file(self, path, cut):
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            start, stop = 0, status.st_size
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if wanted and self.server.ranges else 200)
            if wanted and self.server.ranges:
                start, stop = int(wanted[1]), min(int(wanted[2]) + 1, stop)
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
            self.send_header("Content-Length", str(stop - start))
            if self.server.tags:
                self.send_header("ETag", f'"{status.st_ctime_ns}"')
                self.send_header("Last-Modified", self.date_time_string(status.st_mtime))
            self.end_headers()
            self.close_connection |= cut
            count = max((stop - start) // 2, 1) if cut else stop - start
            self.server.count(count)
            self.connection.sendfile(file, start, count)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`fault(request)` may give a status, "drop" (no answer) or "cut" (half of the body)."""

    request_queue_size = 512

    def __init__(self, folder, delay=0.0, ranges=True, tags=True, handler=Handler):
        super().__init__(("127.0.0.1", 0), partial(handler, directory=str(folder)))
        self.delay, self.ranges, self.tags = delay, ranges, tags
        self.fault = lambda request: None
        self.sent = []  # The size of each body.
        self.count = self.sent.append
        self.url = f"http://127.0.0.1:{self.server_port}"

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


@contextmanager
def serve(folder, **options):
    with Server(folder, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@contextmanager
def serve_s3(folder):
    """The URL of an S3 server: SeaweedFS if it is installed, else moto."""
    port, *others = free_ports(8)
    if weed := shutil.which("weed"):
        names = ["s3.port.grpc"]
        names += [
            f"{n}.port{kind}" for n in ("master", "volume", "filer") for kind in ("", ".grpc")
        ]
        command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.port={port}", *WEED]
        command += [f"-{name}={number}" for name, number in zip(names, others, strict=True)]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    url = f"http://127.0.0.1:{port}"
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            command, cwd=folder, env=os.environ | KEYS, stdout=log, stderr=log
        ) as child,
    ):
        try:
            deadline = time.monotonic() + 90
            while not answers(url):
                assert child.poll() is None and time.monotonic() < deadline, log.name
                time.sleep(0.2)
            yield url
        finally:
            child.kill()


def answers(url):
    with suppress(OSError):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                url, timeout=5
            ).close()
        except urllib.error.HTTPError as error:
            return error.code < 500
        return True
    return False
