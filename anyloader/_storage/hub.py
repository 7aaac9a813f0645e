"""`hf://` URLs. The Hub's client lists the files, and they are then read as any web server's are.

The client's own reads have retries of their own, and do not say which version they are from.
"""

from huggingface_hub import hf_hub_url
from huggingface_hub.utils import build_hf_headers

from anyloader._storage.stores import Store, in_thread
from anyloader._storage.web import Web


class Hub(Web):
    def __init__(self, scheme: str) -> None:
        super().__init__("https")
        self._client = Store(scheme)
        self._urls: dict[str, str] = {}

    def find(self, location: str, suffixes: tuple[str, ...]) -> list[str]:
        return self._client.find(location, suffixes)

    def upload(self, path: str, location: str) -> None:
        self._client.upload(path, location)

    async def _address(self, location: str) -> tuple[str, dict[str, str]]:
        if location not in self._urls:
            self._urls[location] = await in_thread(self._url, location)
        return self._urls[location], build_hf_headers(token=self._client.fs.token)

    def _url(self, location: str) -> str:
        fs = self._client.fs
        if location.startswith("hf://buckets/"):
            return fs.url(location)
        at = fs.resolve_path(location)  # For a repository, `fs.url` would list the file's folder.
        where = {"repo_type": at.repo_type, "revision": at.revision, "endpoint": fs.endpoint}
        return hf_hub_url(at.repo_id, at.path_in_repo, **where)
