"""File formats as datasets. `anyloader.dataset.source` has the contract that they keep."""
