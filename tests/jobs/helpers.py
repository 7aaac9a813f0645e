import os

from tests.helpers import encode, picture

SIZE = 100


def put(path, height):
    """Whatever it holds, the file has the same size and date. Without a height it is damaged."""
    content = encode(picture(height, 6), "PNG") if height else b""
    path.write_bytes(content.ljust(400, b"\0"))
    os.utime(path, (1e9, 1e9))
