"""Generated videos with each frame's number drawn in, and the files of the video recipes."""

import json
from fractions import Fraction

import av
import numpy as np

from tests.helpers import encode, picture

_BITS = 10


def numbered(number, height=48, width=80):
    """A moving picture under a row of black and white cells that spell `number`."""
    frame = np.roll(_scene(height, width), 2 * number, axis=1)
    bits = (number >> np.arange(_BITS)) & 1
    frame[: height // 6] = 255 * bits[np.arange(width) * _BITS // width, None]
    return frame


def _scene(height, width, made={}):  # noqa: B006
    if (height, width) not in made:
        made[height, width] = picture(height, width) // 2 + 60
    return made[height, width]


def numbers_in(frames):
    """The numbers that `numbered` drew in frames (T, H, W, 3), at any size."""
    height, width = frames.shape[1:3]
    cells = frames[:, height // 12, ((np.arange(_BITS) + 0.5) * width / _BITS).astype(int), 1]
    return ((cells > 127) << np.arange(_BITS)).sum(axis=1).tolist()


def write_video(
    path, count=60, fps=30, *, codec="libx264", size=(48, 80), times=None, setup=None, **options
):
    """`times` are in milliseconds. `options` go to the encoder, but `movflags` to the file."""
    flags = {"movflags": options.pop("movflags")} if "movflags" in options else {}
    with av.open(str(path), "w", container_options=flags) as container:
        options = {name.replace("_params", "-params"): value for name, value in options.items()}
        stream = container.add_stream(codec, fps, options, height=size[0], width=size[1])
        stream.codec_context.thread_count = 1
        if times is not None:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        for number in range(count if times is None else len(times)):
            frame = av.VideoFrame.from_ndarray(numbered(number, *size))
            frame.pts = number if times is None else int(times[number])
            frame.time_base = 1 / Fraction(fps) if times is None else Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_plainly(path):
    """Every frame, from PyAV alone."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_kinetics(folder, videos=6, train=6):
    """Clips, and lists of which the one for training names them over and over."""
    (folder / "clips").mkdir(parents=True)
    for number in range(videos):
        size = (48, 80) if number % 3 else (64, 48)
        write_video(folder / f"clips/clip {number}.mp4", 40 + 7 * number, size=size, g="16")
    for split, count in (("train", train), ("val", videos), ("test", 2)):
        lines = (f"clips/clip {n % videos}.mp4 {n % 4}\n" for n in range(count))
        (folder / f"{split}.csv").write_text("".join(lines))
    return folder


def write_frame_list(path, counts, size=(48, 80)):
    """`counts` has each video's name and its number of frames. All share one folder of frames."""
    (frames := path.parent / "frames").mkdir(parents=True, exist_ok=True)
    for number in range(max(counts.values())):
        if not (file := frames / f"{number}.jpg").exists():
            file.write_bytes(encode(numbered(number, *size), quality=90))
    lines = ["original_vido_id video_id frame_id path labels"]
    for video, (name, count) in enumerate(counts.items()):
        lines += [f'{name} {video} {number} frames/{number}.jpg ""' for number in range(count)]
    path.write_text("\n".join(lines) + "\n")
    return path


def write_something(folder, videos=12):
    classes = {"Pushing something": "0", "Putting something on something": "1"}
    templates = ["Pushing [something]", "Putting [something] on [something]"]
    for split, name in (("train", "train"), ("val", "validation")):
        write_frame_list(folder / f"{split}.csv", {str(n): 11 + n for n in range(videos)})
        records = [{"id": str(n), "template": templates[n % 2]} for n in range(videos)]
        (folder / f"something-something-v2-{name}.json").write_text(json.dumps(records))
    (folder / "something-something-v2-labels.json").write_text(json.dumps(classes))
    return folder


def write_ava(folder):
    """Two films with 1 to 3 people in each of 7 seconds. Returns the recipe's arguments."""
    frames = write_frame_list(folder / "frames.csv", {"filmB": 250, "filmA": 250})
    rows = [
        f"{film},{second:04},0.{1 + person}00,0.200,0.{6 + person}00,0.900,{action},0.95\n"
        for film in ("filmA", "filmB")
        for second in range(902, 909)
        for person in range(1 + second % 3)
        for action in (1 + person, 80)
    ]
    (boxes := folder / "boxes.csv").write_text("".join(rows))
    files = {"train_boxes": boxes, "val_predictions": boxes}
    return {"root": folder, "train_frames": frames, "val_frames": frames, **files}
