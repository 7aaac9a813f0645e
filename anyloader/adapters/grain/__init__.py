"""A `grain.IterDataset` whose batches are `jax.Array`s under any `NamedSharding`."""

from anyloader.adapters.grain._loader import DataLoader, DatasetIterator
from anyloader.adapters.grain._processes import gather, keep

__all__ = ["DataLoader", "DatasetIterator", "gather", "keep"]
