"""Images and clips that are decoded late, and the kernels that turn them into batch rows."""
