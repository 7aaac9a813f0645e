"""Plain TFRecord and ArrayRecord files of tf.train.Example, such as the classic ImageNet shards."""

import copy
import os
import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, Unpack

import numpy as np

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._core.errors import (
    BadSampleError,
    Origin,
    PipelineError,
    bad_sample,
    check_integer,
    suggest,
)
from anyloader._core.kinds import implied_kind
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._sources.pieces import Pieces
from anyloader._sources.spark_parts import check_parts
from anyloader._sources.splits import expand_one_split
from anyloader._sources.tfds import records
from anyloader._sources.tfds.example import parse_example
from anyloader._sources.tfds.schema import Feature, FeatureType, Survey, Surveyor
from anyloader._storage import Stamp
from anyloader._storage.index import DependOn, Index, cached_index
from anyloader._storage.locations import bare, each_of, expand_braces
from anyloader._storage.series import check_series

# A file with such a name must be a shard. One with another name is a shard if it starts as one.
SHARD_NAME = re.compile(
    r"([\d}]-of-\d+|\.(tfr(ec(ords?)?)?|records?|array_?records?|riegeli)(-\d+)?)"
    r"(\.(gz|gzip|zlib|z))?$",
    re.IGNORECASE,
)
# Where Spark and Beam leave the parts of attempts that failed.
_UNFINISHED = re.compile(r"/(_temporary|beam-temp-[^/]*)(/|$)")
_LABELS = ("label", "image/class/label")


class ExampleFiles(BuiltInSource):
    def __init__(
        self,
        given: Mapping[str, bool],
        fields: Sequence[str] | None,
        types: Mapping[str, FeatureType],
        fill: Mapping[str, Any],
        first_label: int | None,
        decoding: Decoding,
    ) -> None:
        """`given` has each file that may be a shard, and whether it has to be one."""
        self.decoding, self._first_label = decoding, first_label
        stamps = dict(zip(given, storage.stamps(list(given)), strict=True))
        index = cached_index(
            "examples1", list(given.items()), partial(_scan, given, stamps), stamps
        )
        found = list(given)
        self._locations = [found[number] for number in index.arrays["files"].tolist()]
        counts, versions = index.arrays["counts"].tolist(), [stamps[e] for e in self._locations]
        self.is_remote = any(map(storage.is_remote, self._locations))
        self._records: records.Records
        if index.notes["format"] == "tfrecord":
            self._records = records.TfRecords(self._locations, counts, versions, index.arrays["at"])
        else:
            self._records = records.ArrayRecords(self._locations, counts)
        self._pieces, self._digest = Pieces(counts), index.notes["digest"]
        self.nbytes = sum(each.size for each in versions)

        surveys = {name: Survey(**each) for name, each in index.notes["surveys"].items()}
        self._check_names([*types, *fill], surveys)
        features = [Feature.of(n, each, types.get(n), fill.get(n)) for n, each in surveys.items()]
        self._fields = self._named(features)
        self._fields = self._only(self._fields if fields is None else fields)
        for feature in self._fields.values():
            self._check_alike(feature, surveys[feature.name])
        # One number is no annotation, though many files call their count of channels `depth`.
        self.kinds = {
            n: "plain" for n, each in self._fields.items() if each.is_number and implied_kind(n)
        }

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        more = f" and {len(self._locations) - 1:,} more" if len(self._locations) > 1 else ""
        return f"tfrecord({self._locations[0]!r}{more})"

    def __getitem__(self, index: int) -> Sample:
        data, origin = self._records.read(*self._pieces.find(index)), Origin(self.locate, index)
        sample: Sample = {}
        feature = None
        try:
            stored = _features_of(data)
            for name, feature in self._fields.items():
                sample[name] = feature.decode(stored, name, origin, self.decoding)
        except (BadSampleError, PipelineError):
            raise
        except ValueError as error:
            problem = f"the feature {feature.name!r} cannot be read: {error}" if feature else error
            raise bad_sample(origin, problem) from None
        if self._first_label and "label" in sample:
            if (label := sample["label"]) < self._first_label:
                raise PipelineError(
                    f"{origin} has the label {label}, which is below "
                    f"first_label={self._first_label}. Pass the number of the first class."
                )
            sample["label"] -= self._first_label
        return sample

    def narrow(self, fields: Sequence[str]) -> "ExampleFiles":
        narrowed = copy.copy(self)
        narrowed._fields = self._only(fields)
        return narrowed

    def prefetch(self, indices: Iterable[int]) -> None:
        self._records.prefetch(map(self._pieces.find, indices))

    def locate(self, index: int) -> str:
        shard, record = self._pieces.find(index)
        return f"{self._locations[shard]}, record {record}"

    def identity(self) -> str:
        return f"tfrecord:{self._digest}"

    def _named(self, features: list[Feature]) -> dict[str, Feature]:
        """The features by the names of their fields, which differ for the image and the label."""
        fields = {each.name: each for each in features}
        images = [each.name for each in features if each.content == "image" and each.is_single]
        images = ["image/encoded"] if "image/encoded" in images else images
        if "image" not in fields and len(images) == 1 and not implied_kind(images[0]):
            fields = {"image": fields.pop(images[0]), **fields}
        if self._first_label is not None:
            label = next((fields.pop(name) for name in _LABELS if name in fields), None)
            if not (label and label.is_single and label.stored_as == "int64_list"):
                raise ValueError(
                    f"first_label needs one whole number in each record under {_LABELS[0]!r} or "
                    f"{_LABELS[1]!r}, which {self!r} lacks. Leave it out, and use rename()."
                )
            fields["label"] = label
        return fields

    def _only(self, names: Iterable[str]) -> dict[str, Feature]:
        self._check_names(names := [names] if isinstance(names, str) else list(names), self._fields)
        return {name: self._fields[name] for name in names}

    def _check_names(self, names: Iterable[str], known: Mapping[str, object]) -> None:
        for name in names:
            if name == "label" and name not in known and _LABELS[1] in known:
                raise ValueError(
                    f"{self!r} has no 'label' until it is told the number of the first class in "
                    f"{_LABELS[1]!r}. Pass first_label=1 for the classic ImageNet shards, or 0."
                )
            if name not in known:
                raise ValueError(f"{self!r} has no {name!r}. {suggest(name, known)}")

    def _check_alike(self, feature: Feature, survey: Survey) -> None:
        name, others = feature.name, "name the fields to read with fields=[...]"
        if survey.differs_in is not None:
            raise ValueError(
                f"{self.locate(survey.differs_in)} stores {name!r} as another type than the "
                f"records before it, which have {survey.stored_as}. Write them alike, or {others}."
            )
        is_needed = feature.is_single and feature.fill is None and feature.content != "image"
        if is_needed and survey.lacking_in is not None:
            raise ValueError(
                f"{self.locate(survey.lacking_in)} lacks the feature {name!r}, which "
                f"{self.locate(survey.first_in)} has. Pass fill={{{name!r}: ...}}, or {others}."
            )


def _features_of(data: records.Record | None) -> Mapping[str, Any]:
    if data is None:
        raise ValueError("it is damaged")
    if not (features := parse_example(data)):
        raise ValueError("it is not a tf.train.Example, or it has no features")
    return features


def _scan(given: Mapping[str, bool], stamps: Mapping[str, Stamp], depend_on: DependOn) -> Index:
    """Reads every record once, for where it lies, what it holds and its checksum."""
    formats = _formats(given, stamps)
    offsets, checksums, counts = array("q"), array("I"), []
    surveyor, problem = Surveyor(), "they hold no records"
    for location, file_format in formats.items():
        before = len(checksums)
        if file_format == "tfrecord":
            found = records.each_tfrecord(location, stamps[location], offsets)
        else:
            found = records.each_array_record(location)
        for record, data in enumerate(found):
            try:
                surveyor.add(_features_of(data), len(checksums))
            except OverflowError as error:
                raise ValueError(f"{location}, record {record}: {error}, the limit.") from None
            except ValueError as error:  # It becomes a bad sample when it is read.
                problem = f"as for {location}, record {record}, {error}"
            checksums.append(records.masked_crc(data or b""))
        counts.append(len(checksums) - before)
    if not surveyor.surveys:
        raise ValueError(
            f"No sample can be read from {next(iter(given))} or the files with it: {problem}. For "
            "records of another kind, write a class that reads them and use wrap()."
        )
    arrays = {
        "files": np.flatnonzero([location in formats for location in given]),
        "counts": np.array(counts),
        "at": np.frombuffer(offsets, np.int64),
    }
    notes = {
        "format": next(iter(formats.values())),
        "surveys": {name: asdict(surveyor.surveys[name]) for name in sorted(surveyor.surveys)},
        "digest": digest(np.frombuffer(checksums, np.uint32).astype("<u4")),
    }
    return Index(arrays, notes)


def _formats(given: Mapping[str, bool], stamps: Mapping[str, Stamp]) -> dict[str, str]:
    """The format of each file that holds records. An empty file is a shard with none."""
    formats = {each: found for each in given if (found := records.format_of(each, stamps[each]))}
    series = set(map(_without_digits, formats))
    for location in (each for each in given if each not in formats):
        if records.is_compressed(location, stamps[location]):
            raise ValueError(
                f"{location} is compressed as a whole, so its records cannot be read in a shuffled "
                "order. Decompress each shard once, as with `gzip -dc < shard > shard.tfrecord` "
                "(for ZLIB, `pigz -dzc`)."
            )
        if stamps[location].size and (given[location] or _without_digits(location) in series):
            raise ValueError(
                f"{location} is damaged, or is neither TFRecord nor ArrayRecord. Copy it again, or "
                "name only the shards with a glob."
            )
    if len(kinds := {each: location for location, each in formats.items()}) > 1:
        raise ValueError(
            f"{kinds['tfrecord']} is TFRecord, and {kinds['array_record']} is ArrayRecord. Name "
            "the files of one format with a glob. If they hold different samples, use concat()."
        )
    return formats


def _without_digits(location: str) -> str:
    return re.sub(r"\d+", "", bare(location))


def _candidates(paths: storage.Locations) -> dict[str, bool]:
    """Each file that `paths` stands for, and whether its name or the user says it is a shard."""
    found: dict[str, bool] = {}
    for pattern in (each for given in each_of(paths) for each in expand_braces(given)):
        locations = expand_one_split(pattern, ("",))
        if not _UNFINISHED.search(pattern):
            locations = [each for each in locations if not _UNFINISHED.search(each)]
        named = [each for each in locations if each == pattern or SHARD_NAME.search(bare(each))]
        check_series(pattern, named)  # Again, since a shard's .idx file may have stood in for it.
        check_parts(pattern, locations)
        if twice := next((each for each in locations if each in found), None):
            raise ValueError(f"{twice} is named twice. To repeat its samples, use concat().")
        found |= dict.fromkeys(locations, False) | dict.fromkeys(named, True)
    if not found:
        raise ValueError(f"{paths} names no finished files.")
    return found


def tfrecord(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    fields: Sequence[str] | None = None,
    *,
    first_label: int | None = None,
    types: Mapping[str, FeatureType] | None = None,
    fill: Mapping[str, object] | None = None,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """Open TFRecord or ArrayRecord files of `tf.train.Example`, without TensorFlow.

    The first opening reads every record, to find where it lies and what its features hold.

    Args:
        paths: A file or URL, braces, a glob, a folder, or a list of these.
        fields: The fields to read. By default, all.
        first_label: The number of the first class, which is 1 in the classic ImageNet shards. With
            it, the feature `image/class/label` or `label` becomes a `label` that counts from 0.
        types: For some features, `str`, `bytes` or `"image"` in place of what their values show,
            or `list` for one that should be an array or a list even with one value.
        fill: For some features, what stands in for a missing value. A feature with a varying
            number of values is padded with it to the most that any record has.
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Returns:
        A dataset with a field for each feature, under the feature's name. `image/encoded`, or
        else the only feature of image files, is named `image`, and is uint8 (H, W, 3). A feature
        with one value in every record is an int, a float32, text or bytes. Any other is an int64
        or float32 array, or a list.

    Examples:
        >>> sample = al.tfrecord("imagenet/train-*", first_label=1)[0]
        >>> sample["image"].shape, int(sample["label"])
        ((40, 70, 3), 0)
    """
    if first_label is not None:
        first_label = check_integer("first_label", first_label)
    return Dataset(
        ExampleFiles(
            _candidates(paths), fields, types or {}, fill or {}, first_label, Decoding.of(decoding)
        )
    )
