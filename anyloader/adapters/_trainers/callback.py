"""The entry point through which `lightning.pytorch` adds a callback to every `Trainer`."""

from lightning.pytorch import Callback

from anyloader.adapters._trainers.lightning import Hooks


class LoaderCallback(Hooks, Callback):
    """Keeps anyloader's loaders and a `Trainer` in step. Lightning adds it by itself."""

    library = "lightning"
