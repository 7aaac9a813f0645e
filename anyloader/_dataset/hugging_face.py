"""The rows of a Hugging Face dataset, with its images left as files for our own decoder."""

import os
from typing import Any

from anyloader._core.kinds import implied_kind
from anyloader._media.image import EncodedImage
from anyloader._storage import read_file


class UndecodedRows:
    """The rows that `source[index]` gives while it has no format, but with `Pixels` as images."""

    def __init__(self, source: Any) -> None:
        import datasets

        self._images = {
            name: feature
            for name, feature in source.features.items()
            if type(feature) is datasets.Image and feature.decode and feature.mode is None
        }
        for name in self._images:
            source = source.cast_column(name, datasets.Image(decode=False))
        self._source = source

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self._source[index]
        for name, feature in self._images.items():
            if (file := row.get(name)) is None:
                continue
            if file["bytes"] is None and not os.path.isfile(file["path"]):
                row[name] = feature.decode_example(file)  # It lies in an archive, or on the hub.
                continue
            data, origin = file["bytes"] or read_file(file["path"]), f"Row {index} of the dataset"
            row[name] = EncodedImage(data, origin, kind=implied_kind(name)).pixels()
        return row
