"""Workers on a Ray cluster. Ray places them, carries their messages and notices lost nodes.

Each worker is an ordinary worker process (process.py), which an actor starts on its node and looks
after (host.py). So a crash or a stuck sample is seen and named, just as on the trainer's machine.
In the trainer, a thread for each worker copies its results into shared memory (handle.py).
"""
