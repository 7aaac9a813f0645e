"""The public names of video loading."""

from anyloader.media.video import open_video
from anyloader.sampler.multigrid import Multigrid
from anyloader.sources.video_ava import ava
from anyloader.sources.video_frame_list import frame_list, something_something
from anyloader.sources.video_list import video_list
from anyloader.sources.video_views import pool_views, video_views

__all__ = [
    "Multigrid",
    "ava",
    "frame_list",
    "open_video",
    "pool_views",
    "something_something",
    "video_list",
    "video_views",
]
