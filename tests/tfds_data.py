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


def example(row):
    """A tf.train.Example, made with the classes that TFDS generated from TensorFlow's own."""
    from tensorflow_datasets.proto import tf_example_pb2

    made = tf_example_pb2.Example()
    for name, value in row.items():
        values = value if isinstance(value, list) else [value]
        values = [each.encode() if isinstance(each, str) else each for each in values]
        feature = made.features.feature[name]
        if values:
            lists = {int: feature.int64_list, float: feature.float_list, bytes: feature.bytes_list}
            lists[type(values[0])].value.extend(values)
    return made.SerializeToString(deterministic=True)


def write_examples(path, rows, file_format="tfrecord", group_size=1):
    from array_record.python.array_record_module import ArrayRecordWriter

    path.parent.mkdir(parents=True, exist_ok=True)
    if file_format == "tfrecord":
        path.write_bytes(b"".join(frame(example(row)) for row in rows))
    else:
        writer = ArrayRecordWriter(str(path), f"group_size:{group_size}")
        for row in rows:
            writer.write(example(row))
        writer.close()
    return path
