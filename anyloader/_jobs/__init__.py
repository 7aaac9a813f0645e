"""Jobs on a whole dataset: cutting them into runs of rows, and resuming them after a failure.

A `Job` (job.py) sends its runs through the parallel map and keeps the finished ones in the disk
cache (saved_runs.py), under a key of all that went into them (keys.py).
"""
