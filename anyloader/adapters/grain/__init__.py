"""A `grain.IterDataset` whose batches are `jax.Array`s under any `NamedSharding`."""

from anyloader.adapters.grain.loader import DataLoader, DatasetIterator
from anyloader.adapters.grain.processes import gather, keep

__all__ = ["DataLoader", "DatasetIterator", "gather", "keep"]
