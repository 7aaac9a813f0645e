"""The NumPy loader, which the adapters subclass: its options, progress and workers."""
