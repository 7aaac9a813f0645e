"""What every layer shares: errors, keyed randomness, digests, limits, timing and compiling."""
