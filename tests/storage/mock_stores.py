"""Just enough of Google Cloud Storage, S3 and the Hugging Face Hub, on loopback."""

import gzip
import json
import os
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.servers import Handler


class StoreHandler(Handler):
    """Serves the folder as a bucket. `server.fault` may give a status, or a status and a body."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.fault(self):
            self.answer(*(fault if isinstance(fault, tuple) else (fault,)))
        else:
            url = urlsplit(self.path)
            self.route(unquote(url.path), parse_qs(url.query))

    do_HEAD = do_POST = do_GET

    def answer(self, status, body="", **headers):
        body = json.dumps(body) if isinstance(body, dict | list) else body
        data = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def file(self, name):
        path = os.path.join(self.directory, name)
        return path if os.path.isfile(path) else None

    def names(self):
        return sorted(os.listdir(self.directory))


class Google(StoreHandler):
    def route(self, path, query):
        if path.rstrip("/").endswith("/o"):
            prefix = query.get("prefix", [""])[0]
            items = [self.describe(name) for name in self.names() if name.startswith(prefix)]
            self.answer(200, {"kind": "storage#objects", "items": items})
        elif not (found := self.file(name := path.partition("/o/")[2])):
            self.answer(404)
        elif "alt" in query:
            self.send_file(found, cut=False)
        else:
            self.answer(200, self.describe(name))

    def describe(self, name):
        status = os.stat(self.file(name))
        return {
            "name": name,
            "size": str(status.st_size),
            "generation": str(status.st_ctime_ns),
            "updated": "2020-01-01T00:00:00.000Z",
            **({"contentEncoding": "gzip"} if "encoded" in name else {}),
        }


class S3(StoreHandler):
    def route(self, path, query):
        if not (found := self.file(path.split("/", 2)[-1])):
            self.answer(*((200, "<ListBucketResult/>") if "list-type" in query else (404,)))
        elif self.command == "HEAD":
            status = os.stat(found)
            headers = {"Content-Length": status.st_size, "ETag": f'"{status.st_ctime_ns}"'}
            self.answer(200, **headers, Last_Modified=self.date_time_string(status.st_mtime))
        else:
            self.send_file(found, cut=False)


class Hub(StoreHandler):
    """The dataset `me/set`. Like the Hub, it sends downloads on to a signed URL."""

    SIGNATURE = "a%2Fb%3D%7E"

    def route(self, path, query):
        name = path.rpartition("/")[2]
        if "/tree/" in path:
            sizes = {each: os.path.getsize(self.file(each)) for each in self.names()}
            entries = [{"type": "file", "path": n, "size": s, "oid": n} for n, s in sizes.items()]
            self.answer(200, entries)
        elif path.startswith("/api/"):
            self.answer(200, {"id": "me/set"})
        elif not (found := self.file(name)):
            self.answer(404)
        elif "/resolve/" in path:
            tag = f'"{os.stat(found).st_ctime_ns}"'
            self.answer(302, Location=f"/cdn/{name}?sig={self.SIGNATURE}", X_Linked_Etag=tag)
        elif self.path.endswith(self.SIGNATURE):
            self.send_file(found, cut=False)
        else:
            self.answer(403)


class Proxy(StoreHandler):
    """Answers from the folder itself, and only what is asked of it as a proxy."""

    def route(self, path, query):
        found = self.path.startswith("http://") and self.file(path[1:])
        self.send_file(found, cut=False) if found else self.answer(404)


class Encoding(StoreHandler):
    """By `server.style`, compresses every file, with or without ranges, or tells no size."""

    def route(self, path, query):
        if not (found := self.file(path[1:])):
            return self.answer(404)
        data, headers = Path(found).read_bytes(), {"ETag": '"1"', "Content_Encoding": "gzip"}
        if self.server.style == "unsized":
            self.close_connection = True
            return self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + data)
        data = data if path.endswith(".gz") else gzip.compress(data, mtime=0)
        if self.server.style == "gzip" or "Range" not in self.headers:
            return self.answer(200, data, **headers)
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if start >= len(data):
            return self.answer(416)
        part = data[start : last + 1]
        where = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return self.answer(206, part, Content_Range=where, **headers)
