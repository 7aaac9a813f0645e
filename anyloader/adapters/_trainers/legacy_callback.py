"""The entry point through which `pytorch_lightning` adds a callback to every `Trainer`."""

from pytorch_lightning import Callback

from anyloader.adapters._trainers.lightning import Hooks


class LoaderCallback(Hooks, Callback):
    """Keeps anyloader's loaders and a `Trainer` in step. Lightning adds it by itself."""

    library = "pytorch_lightning"
