from . import recipes, testing, transforms
from ._config.builder import Builder
from ._config.config import from_builder, from_config
from ._config.processors import register_processor
from ._config.standard import register_builder
from ._core.errors import BadSampleError, PipelineError
from ._core.randomness import Rng
from ._dataset.dataset import Dataset, concat
from ._dataset.order import Order
from ._dataset.source import Source
from ._dataset.wrap import wrap
from ._inspection.preview import preview
from ._loader.loader import Loader
from ._media.image import open_image
from ._media.pixels import Pixels
from ._media.video.file import open_video
from ._orders.buckets import AspectBuckets, LengthBuckets
from ._orders.mixes import mix, mix_batches
from ._orders.multigrid import Multigrid
from ._orders.packed import PackedSequences
from ._orders.repeated import Repeated
from ._orders.shard_local import ShardLocal
from ._orders.strategies import Menu, Strategy, register_strategy
from ._orders.weighted import ClassBalanced, Weighted
from ._packing.writer import pack
from ._sources.arrays import from_arrays
from ._sources.coco import coco_captions
from ._sources.coco_detection import coco_detection
from ._sources.folder import image_folder
from ._sources.lmdb import lmdb
from ._sources.paired_files import paired_files
from ._sources.tables.table import table
from ._sources.tar.webdataset import webdataset
from ._sources.tfds.dataset import tfds
from ._sources.tfds.plain import tfrecord
from ._sources.video.ava import ava
from ._sources.video.frame_list import frame_list
from ._sources.video.something_something import something_something
from ._sources.video.video_list import video_list
from ._sources.video.views import pool_views, video_views
from ._text.encoders import Tokenizer
from ._text.opening import tokenizer
from ._text.training import train_sentencepiece
from ._workers.options import RayWorkers
from .adapters._frameworks import loaders
from .sampler.orders import Schedule, Setting

__all__ = [
    "AspectBuckets",
    "BadSampleError",
    "Builder",
    "ClassBalanced",
    "Dataset",
    "LengthBuckets",
    "Loader",
    "Menu",
    "Multigrid",
    "Order",
    "PackedSequences",
    "PipelineError",
    "Pixels",
    "RayWorkers",
    "Repeated",
    "Rng",
    "Schedule",
    "Setting",
    "ShardLocal",
    "Source",
    "Strategy",
    "Tokenizer",
    "Weighted",
    "ava",
    "coco_captions",
    "coco_detection",
    "concat",
    "frame_list",
    "from_arrays",
    "from_builder",
    "from_config",
    "image_folder",
    "lmdb",
    "loaders",
    "mix",
    "mix_batches",
    "open_image",
    "open_video",
    "pack",
    "paired_files",
    "pool_views",
    "preview",
    "recipes",
    "register_builder",
    "register_processor",
    "register_strategy",
    "something_something",
    "table",
    "testing",
    "tfds",
    "tfrecord",
    "tokenizer",
    "train_sentencepiece",
    "transforms",
    "video_list",
    "video_views",
    "webdataset",
    "wrap",
]
