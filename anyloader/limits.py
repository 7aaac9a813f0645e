"""The sizes beyond which input is refused, so that no file can take unbounded memory or time."""

MAX_PIXELS = 1 << 27  # In one image: 134 million, or 400 MB as RGB.
