"""A `torch.utils.data.DataLoader` whose batches are tensors on the chosen device."""

from anyloader.adapters.torch._loader import DataLoader
from anyloader.adapters.torch._processes import gather, keep

__all__ = ["DataLoader", "gather", "keep"]
