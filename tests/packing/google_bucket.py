"""Enough of Google Cloud Storage to write small files to, on loopback."""

import json
import os
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.storage.mock_stores import Google


class WritableGoogle(Google):
    def do_POST(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "/rewriteTo/" in url.path:
            source, name = (unquote(e.rpartition("/o/")[2]) for e in url.path.split("/rewriteTo/"))
            self.store(name, Path(self.file(source)).read_bytes())
            return self.answer(200, {"done": True, "resource": self.describe(name)})
        _, details, content, _ = body.split(body.partition(b"\n")[0])
        name = json.loads(details.partition(b"\n\n")[2])["name"]
        if parse_qs(url.query).get("ifGenerationMatch") == ["0"] and self.file(name):
            return self.answer(412)
        self.store(name, content.partition(b"\n\n")[2].removesuffix(b"\n"))
        return self.answer(200, self.describe(name))

    def do_DELETE(self):
        if found := self.file(unquote(urlsplit(self.path).path.partition("/o/")[2])):
            os.unlink(found)
        self.answer(204 if found else 404)

    def store(self, name, content):
        (path := Path(self.directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def route(self, path, query):
        if not path.rstrip("/").endswith("/o"):
            return super().route(path, query)
        prefix, root = query.get("prefix", [""])[0], Path(self.directory)
        names = (str(each.relative_to(root)) for each in root.rglob("*") if each.is_file())
        below = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
        items = [self.describe(prefix + name) for name in below if "/" not in name]
        folders = {f"{prefix}{name.partition('/')[0]}/" for name in below if "/" in name}
        return self.answer(200, {"kind": "storage#objects", "items": items, "prefixes": [*folders]})
