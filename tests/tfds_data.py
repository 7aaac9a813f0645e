"""Datasets that TFDS itself prepares."""

import struct
from pathlib import Path
from unittest import mock

import google_crc32c


def frame(data):
    """One TFRecord record."""

    def checked(part):
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15) + (crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(data))) + checked(data)


def import_tfds():
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds


def prepare(data_dir, file_format, features, splits, shards=3, version="1.0.0"):
    """The folder of the dataset "toy", whose `splits` are lists of examples, kept in order."""
    tfds = import_tfds()

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)

        def _info(self):
            described = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=described, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    def write_frames(path, examples):
        Path(path).write_bytes(b"".join(frame(data) for _, data in examples))

    builder = Toy(data_dir=data_dir, file_format=file_format)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    # TFDS would import TensorFlow to frame TFRecords, and to name the dtype of a ragged feature.
    adapter = tfds.core.file_adapters.TfRecordFileAdapter
    with (
        mock.patch.object(adapter, "write_examples", write_frames),
        mock.patch.object(tfds.features.TensorInfo, "dtype", property(lambda info: info.np_dtype)),
    ):
        builder.download_and_prepare(download_config=config)
    return data_dir / "toy" / version
