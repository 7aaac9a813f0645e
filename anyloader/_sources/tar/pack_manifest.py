"""The file that makes a folder of shards a pack."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from anyloader import _storage as storage
from anyloader._core.kinds import KINDS, Kind
from anyloader._storage.folders import Folder

MANIFEST = "anyloader-pack.json"
VERSION = 2  # Version 1 is the same without the last three keys and the hashes of the inputs.


@dataclass
class Manifest:
    source: str  # The identity of the dataset that was packed.
    source_samples: int
    settings: dict[str, Any]
    fields: list[str]
    classes: list[str] | None
    # Each has its name, samples and bytes, and the count and the hash of the samples that went in.
    shards: list[dict[str, Any]] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)  # Index and reason.
    complete: bool = False
    kinds: dict[str, Kind] = field(default_factory=dict)  # Those that names do not imply.
    keypoint_pairs: list[list[int]] | None = None
    category_ids: list[int] | None = None

    @property
    def names(self) -> dict[str, Any]:
        """What says which label and which keypoint is which."""
        return {name: vars(self)[name] for name in ("classes", "keypoint_pairs", "category_ids")}

    @property
    def samples(self) -> int:
        return sum(shard["samples"] for shard in self.shards)

    @property
    def covered(self) -> int:
        """How many of the source's samples have been packed or left out."""
        return self.samples + len(self.skipped)

    def first_shards(self, count: int) -> "Manifest":
        """The manifest as it was when only this many shards had been written."""
        shards = self.shards[:count]
        covered = sum(shard["source_samples"] for shard in shards)
        skipped = [each for each in self.skipped if each["index"] < covered]
        kept = replace(self, shards=shards, skipped=skipped, complete=False)
        return kept if kept.samples else replace(kept, fields=[], kinds={})

    def write(self, folder: Folder) -> None:
        with folder.writing(MANIFEST) as file:
            file.write(json.dumps({"version": VERSION, **asdict(self)}, indent=1).encode())

    @classmethod
    def read(cls, folder: str) -> "Manifest":
        location = storage.join(folder, MANIFEST)
        content = storage.read_file(location)
        try:
            values = json.loads(content)
            if (version := values.pop("version")) in (1, VERSION):
                manifest = cls(**values)
                if not set(manifest.kinds.values()) <= set(KINDS):
                    raise ValueError("it names an unknown kind of field")
                if all(_is_shard(each) for each in manifest.shards):
                    return manifest
                raise ValueError("it lists something that is not a shard of its own folder")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError(f"{location} is damaged: {error}. Pack the data again.") from None
        raise ValueError(
            f"{location} has version {version!r}, and this anyloader reads up to {VERSION}. "
            "Upgrade anyloader."
        )


def shard_name(number: int) -> str:
    return f"shard-{number:06}.tar"


def _is_shard(entry: dict[str, Any]) -> bool:
    counts = entry["samples"], entry["bytes"]
    named = entry["name"] == shard_name(int(entry["name"][6:-4]))
    return named and all(isinstance(count, int) for count in counts)
