"""One data pipeline, the same batches in PyTorch and JAX."""

from anyloader.dataset import Dataset, concat
from anyloader.errors import BadSampleError
from anyloader.exports import from_modules
from anyloader.loader import Loader
from anyloader.sources.arrays import from_arrays
from anyloader.sources.folder import image_folder
from anyloader.sources.wrapped import wrap

__all__ = [
    "BadSampleError",
    "Dataset",
    "Loader",
    "concat",
    "from_arrays",
    "image_folder",
    "wrap",
]
__getattr__ = from_modules(
    __name__,
    *("sources.tables", "sources.coco", "sources.lmdb", "sources.tfds", "sources.webdataset"),
    *("sources.videos", "text", "mixing", "builders", "sampler.shard_local", "packing.writer"),
)
