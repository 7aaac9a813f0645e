from . import recipes, testing, transforms
from .builders.builder import Builder
from .builders.config import from_builder, from_config, loaders
from .builders.processors import register_processor
from .builders.standard import register_builder
from .dataset import Dataset, concat
from .errors import BadSampleError
from .inspection.preview import preview
from .loader import Loader
from .media.image import open_image
from .media.video import open_video
from .mixing import mix, mix_batches
from .packing.writer import pack
from .sampler.buckets import AspectBuckets, LengthBuckets
from .sampler.multigrid import Multigrid
from .sampler.shard_local import ShardLocal
from .sampler.strategies import Menu, Strategy, register_strategy
from .sampler.weighted import ClassBalanced, Weighted
from .sources.arrays import from_arrays
from .sources.coco import coco_captions
from .sources.folder import image_folder
from .sources.lmdb import lmdb
from .sources.tables.table import table
from .sources.tfds import tfds
from .sources.video_ava import ava
from .sources.video_frame_list import frame_list, something_something
from .sources.video_list import video_list
from .sources.video_views import pool_views, video_views
from .sources.webdataset import webdataset
from .sources.wrapped import wrap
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
    "ShardLocal",
    "Strategy",
    "Tokenizer",
    "Weighted",
    "ava",
    "coco_captions",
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
    "tokenizer",
    "train_sentencepiece",
    "transforms",
    "video_list",
    "video_views",
    "webdataset",
    "wrap",
]
