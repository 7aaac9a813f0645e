"""File formats as datasets. `anyloader._dataset.source` has the contract that they keep."""
