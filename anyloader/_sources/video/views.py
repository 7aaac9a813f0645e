"""Testing on several clips and crops of each video, and pooling their scores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.context import Context
from anyloader._core.errors import check_choice, check_integer
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.views import View
from anyloader._media.conversion import from_user


class VideoViews(View):
    def __init__(self, data: Dataset, views: int, crops: int) -> None:
        self.parts = (data,)
        self.classes = data.source.classes
        self.views, self.crops = check_integer("views", views, 1), check_integer("crops", crops, 1)
        if views > 1 and not data._reader.obeys("view"):
            raise ValueError('For several views, first map SampleClip(..., position="view").')
        if crops > 1 and not data._reader.obeys("crop"):
            raise ValueError("For several crops, first map ViewCrop(size).")

    def __len__(self) -> int:
        return len(self.parts[0]) * self.views * self.crops

    def __repr__(self) -> str:
        return f"{self.views} views x {self.crops} crops of {self.parts[0].source!r}"

    def find(self, index: int) -> tuple[Dataset, int]:
        return self.parts[0], index // (self.views * self.crops)

    def load(self, index: int, key: int, context: Context) -> Sample:
        view, crop = divmod(index % (self.views * self.crops), self.crops)
        context.view, context.crop = (view, self.views), (crop, self.crops)
        return super().load(index, key, context)

    def identity(self) -> str:
        return f"views:{self.views}x{self.crops}:{self.parts[0]._reader.identity}"


def video_views(data: Dataset, views: int = 10, crops: int = 3) -> Dataset:
    """Repeat each video as several clips and crops, for multi-view testing.

    The samples of a video are consecutive and are decoded together, so do not shuffle them.

    Args:
        data: Videos over which `T.SampleClip(..., position="view")` and `T.ViewCrop` are mapped.
        views: The number of clips, which are spread over the video's length.
        crops: The number of crops of each clip, which are spread along its long side.

    Returns:
        A dataset with `views * crops` samples for each video. `pool_views` joins their scores.

    Examples:
        >>> view = T.SampleClip(4, position="view"), T.ViewCrop(48)
        >>> test = al.video_views(al.wrap([{"video": video}]).map(*view), views=2, crops=3)
        >>> len(test), test[0]["video"].shape
        (6, (4, 48, 48, 3))
    """
    return Dataset(VideoViews(data, views, crops), (), data.defaults)


class Pooled(NamedTuple):
    scores: np.ndarray  # A row for each video: zeros if it had no valid view.
    counts: np.ndarray  # How many of its views were valid.


def pool_views(
    data: Dataset,
    scores: ArrayLike,
    index: ArrayLike,
    valid: ArrayLike | None = None,
    *,
    how: str = "sum",
) -> Pooled:
    """Combine a model's scores for the views of each video into one row for that video.

    Join the rows of all batches and ranks first, in any order. Rows that are not valid and repeats
    of an index are left out.

    Args:
        data: The dataset that `video_views` returned.
        scores: The model's outputs, (rows, classes).
        index: The batches' `index`, (rows,).
        valid: The batches' `valid`, if they have it.
        how: "sum", "mean" or "max".

    Returns:
        A named tuple of `scores`, (videos, classes), and `counts`, the number of valid views of
        each video. A video with no valid view has zeros.

    Examples:
        >>> test = al.video_views(al.wrap([{"video": video}]).map(T.ViewCrop(48)), views=1, crops=2)
        >>> al.pool_views(test, [[1.0, 0.0], [2.0, 5.0]], index=[0, 1]).scores.tolist()
        [[3.0, 5.0]]
    """
    check_choice("how", how, ("sum", "mean", "max"))
    if not isinstance(source := data.source, VideoViews):
        raise TypeError(f"Expected the dataset that video_views gave, not {source!r}.")
    scores, index = np.asarray(from_user(scores)), np.asarray(from_user(index))
    valid = np.ones(index.shape, bool) if valid is None else np.asarray(from_user(valid), bool)
    if not scores.shape[:1] == index.shape == valid.shape:
        shapes = f"{scores.shape}, {index.shape} and {valid.shape}"
        raise ValueError(f"scores, index and valid need the same rows, but are {shapes}.")
    if ((index < 0) | (index > len(data))).any():
        raise IndexError(f"index has values outside a dataset of {len(data)} samples.")
    rows = np.flatnonzero(valid & (index < len(data)))
    index, first = np.unique(index[rows], return_index=True)
    videos, starts, counts = np.unique(
        index // (source.views * source.crops), return_index=True, return_counts=True
    )
    scores = scores[rows[first]]
    if how == "max":
        found = np.maximum.reduceat(scores, starts)
    else:
        found = np.add.reduceat(scores, starts, dtype=np.float64)
        found = (found.T / counts).T if how == "mean" else found
    size = len(source.parts[0])
    pooled = Pooled(np.zeros((size, *found.shape[1:]), found.dtype), np.zeros(size, np.int64))
    pooled.scores[videos], pooled.counts[videos] = found, counts
    return pooled
