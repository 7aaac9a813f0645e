from . import recipes, testing, transforms
from .adapters.frameworks import loaders
from .config.builder import Builder
from .config.config import from_builder, from_config
from .config.processors import register_processor
from .config.standard import register_builder
from .core.errors import BadSampleError, PipelineError
from .core.randomness import Rng
from .dataset.dataset import Dataset, concat
from .dataset.order import Order
from .dataset.source import Source
from .dataset.wrap import wrap
from .inspection.preview import preview
from .loader.loader import Loader
from .media.image import open_image
from .media.pixels import Pixels
from .media.video.file import open_video
from .orders.buckets import AspectBuckets, LengthBuckets
from .orders.mixes import mix, mix_batches
from .orders.multigrid import Multigrid
from .orders.packed import PackedSequences
from .orders.repeated import Repeated
from .orders.shard_local import ShardLocal
from .orders.strategies import Menu, Strategy, register_strategy
from .orders.weighted import ClassBalanced, Weighted
from .packing.writer import pack
from .sampler.orders import Schedule, Setting
from .sources.arrays import from_arrays
from .sources.coco import coco_captions
from .sources.coco_detection import coco_detection
from .sources.folder import image_folder
from .sources.lmdb import lmdb
from .sources.paired_files import paired_files
from .sources.tables.table import table
from .sources.tar.webdataset import webdataset
from .sources.tfds.dataset import tfds
from .sources.tfds.plain import tfrecord
from .sources.video.ava import ava
from .sources.video.frame_list import frame_list, something_something
from .sources.video.video_list import video_list
from .sources.video.views import pool_views, video_views
from .text.encoders import Tokenizer
from .text.opening import tokenizer
from .text.training import train_sentencepiece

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
