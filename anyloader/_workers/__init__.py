"""Worker processes, on this machine or on a Ray cluster, for loaders and whole-dataset jobs.

This package knows nothing of batches. A `Work` (work.py) says what to do with a task, a `Launcher`
(handle.py) starts workers somewhere, and a `Pool` (pool.py) keeps them busy with upcoming tasks.
"""
