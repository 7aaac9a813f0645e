"""The check of what may follow MixUp or CutMix in a pipeline.

They really run last, on the whole batch. So a later step is allowed only if its result is the same
before the mixing as after it.
"""

from collections.abc import Iterable

from anyloader._core.errors import PipelineError
from anyloader.transforms._base import Effects, Transform


class MixingRecord:
    """The mixing that a pipeline has asked for so far."""

    def __init__(self, earlier: Iterable["MixingRecord"]) -> None:
        self._stages: set[str] = set()
        self._fields: set[str] = set()
        for each in earlier:
            self._stages |= each._stages
            self._fields |= each._fields

    def add(self, step: Transform) -> None:
        """Refuse `step` if it cannot follow that mixing, and record any of its own."""
        if (stage := step._batch_stage()) and stage.mixed_fields():
            if repr(stage) in self._stages:
                raise PipelineError(f"{step} is in the pipeline twice. Leave one out.")
            self._stages.add(repr(stage))
            self._fields.update(stage.mixed_fields())
        elif self._fields:
            if not self._is_indifferent(effects := step.effects()):
                raise PipelineError(
                    f"{step} cannot follow MixUp or CutMix: they mix finished batches, so it would "
                    "see each sample before the mixing. Put it before them, or point it at another "
                    "field with field=. Normalize, ChannelsFirst, select and rename may follow."
                )
            self._fields |= {new for old, new in effects.renames.items() if old in self._fields}

    def _is_indifferent(self, effects: Effects) -> bool:
        mixed = self._fields
        if effects.is_linear:
            return all(old in mixed or new not in mixed for old, new in effects.renames.items())
        if effects.reads is None or not mixed.isdisjoint(effects.reads):
            return False
        return not any(map(effects._may_write, mixed))
