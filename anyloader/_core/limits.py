"""The sizes beyond which input is refused, so that no file can take unbounded memory or time."""

MAX_PIXELS = 1 << 27  # In one image: 134 million, or 400 MB as RGB.
MAX_FRAMES = 1 << 22  # In one video: 38 hours at 30 a second.
MAX_CLIP_PIXELS = 1 << 30  # In the frames of one sample: 3.2 GB as RGB.
MAX_LINE = 1 << 14  # Characters in a line of a video list, a frame list or an AVA file.
MAX_ROW_BYTES = 1 << 26  # In one row of a CSV or JSON table.
MAX_COLUMNS = 10_000  # In one CSV or JSON table.
MAX_NESTING = 64  # Levels of lists and dicts, in JSON rows and pickles.
