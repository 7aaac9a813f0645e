"""Decoding the files of a batch of small images into one array, so that transforms run once."""

import numpy as np

from anyloader._batch.collate import Mismatch, collate_values
from anyloader._core.context import Context
from anyloader._core.errors import is_passing, is_samples_fault
from anyloader._core.stopwatch import COLLATE, DECODE
from anyloader._core.trees import Sample
from anyloader._dataset.reader import SampleReader
from anyloader._media.image_batch import ImageBatch
from anyloader._media.pixels import Pixels
from anyloader._workers.work import NO_SAMPLE, Heartbeat

_PLAIN = (int, str, np.generic, float)


class SmallFiles:
    """Reads a dataset without transforms as columns, if `name` holds small images of one size.

    Every sample is checked. Once a batch does not qualify, no later one is tried, since each failed
    attempt reads files twice. This only affects the speed: the batches are the same either way.
    """

    def __init__(self, reader: SampleReader, name: str) -> None:
        self._reader, self._name = reader, name
        self.is_worth_trying = True

    def read(
        self, indices: list[int], keys: list[int], heartbeat: Heartbeat, context: Context
    ) -> Sample | None:
        """The columns of these samples, or None if they have to go one by one."""
        try:
            columns = self._stack(indices, keys, heartbeat, context)
        except Mismatch:
            columns = None
        except Exception as error:
            if is_passing(error) or is_samples_fault(error):
                raise
            columns = None  # Loading them one by one raises it again, and names the sample.
        self.is_worth_trying = columns is not None
        return columns

    def _stack(
        self, indices: list[int], keys: list[int], heartbeat: Heartbeat, context: Context
    ) -> Sample | None:
        load, name = self._reader.load, self._name
        own = Context(context.step, stopwatch=context.stopwatch)
        samples: list[Sample] = []
        self._reader.prefetch(indices)
        for index, key in zip(indices, keys, strict=True):
            heartbeat(index)
            sample = load(index, key, own)
            image, sample[name] = sample.get(name), 0
            if not isinstance(image, Pixels) or not image._is_untouched or own.kinds.declared:
                return None
            source = image._source
            if not samples:
                if not ImageBatch.can_hold(np.empty((0, *image.shape), source.dtype)):
                    return None
                stack, whole = np.empty((len(indices), *image.shape), np.uint8), image._window
                form = source.shape, source.dtype, False, sample.keys()
            if (source.shape, source.dtype, image._flat, sample.keys()) != form:
                return None
            context.stopwatch.enter(DECODE)
            stack[len(samples)] = source.read(whole)
            samples.append(sample)
        heartbeat(NO_SAMPLE)
        context.stopwatch.enter(COLLATE)
        columns = {field: [sample[field] for sample in samples] for field in samples[0]}
        # Anything but a number or a string might have to move with the image.
        types = {type(value) for values in columns.values() for value in values}
        if not all(issubclass(each, _PLAIN) for each in types):
            return None
        context.kinds = own.kinds
        return {field: collate_values(each) for field, each in columns.items()} | {name: stack}
