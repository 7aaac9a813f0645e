"""A cheap HTTP server on loopback that answers as late as an object store does."""

import grp
import os
import pwd
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.servers import free_ports

# Plain nginx can delay only a refusal. So each request is refused first, and then served.
_CONFIG = """
user {user} {group}; daemon off; master_process off; pid {work}/pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  sendfile on; tcp_nopush on; keepalive_requests 1000000;
  log_format sizes $body_bytes_sent; access_log {work}/sizes sizes buffer=64k flush=100ms;
  client_body_temp_path {work}; proxy_temp_path {work}; fastcgi_temp_path {work};
  uwsgi_temp_path {work}; scgi_temp_path {work};
  server {{
    listen 127.0.0.1:{port} backlog=4096; root "{folder}";
    location / {{
      auth_basic delay; auth_basic_user_file /dev/null; auth_delay {delay}ms;
      error_page 401 = @files;
    }}
    location @files {{ log_not_found off; }}
  }}
}}
"""


@dataclass
class Nginx:
    url: str
    process: psutil.Process
    log: Path

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def bytes_sent(self) -> int:
        time.sleep(0.2)  # Until the log is flushed.
        return sum(map(int, self.log.read_text().split()))


@contextmanager
def serve(folder: Path, delay: float) -> Iterator[Nginx]:
    """Serve the files of `folder`, each `delay` seconds after it is asked for."""
    if not (program := shutil.which("nginx")):
        raise SystemExit("This benchmark needs nginx 1.19.5 or later on the path.")
    with tempfile.TemporaryDirectory() as work:
        (port,), config = free_ports(1), Path(work, "nginx.conf")
        owner = {"user": pwd.getpwuid(os.getuid())[0], "group": grp.getgrgid(os.getgid())[0]}
        places = {"work": work, "port": port, "folder": folder}
        config.write_text(_CONFIG.format(**owner, **places, delay=round(delay * 1000)))
        with subprocess.Popen([program, "-c", config, "-e", "stderr"]) as child:
            try:
                while not Path(work, "pid").exists():  # It is written once the port is open.
                    if child.poll() is not None:
                        raise SystemExit("nginx did not start.")
                    time.sleep(0.02)
                url = f"http://127.0.0.1:{port}"
                yield Nginx(url, psutil.Process(child.pid), Path(work, "sizes"))
            finally:
                child.kill()
