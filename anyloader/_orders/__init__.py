"""The orders beyond a plain shuffle: weights, buckets, multigrid, shard-local and mixes."""
