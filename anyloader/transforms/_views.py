"""Several augmented views of one image, from one decode."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import ANNOTATIONS, PICTURES, FieldKinds
from anyloader._core.randomness import Rng, make_key
from anyloader._core.trees import Sample, is_flat_list, leaves, read_field, remove_field
from anyloader._media.derived import Shared
from anyloader._media.pixels import Pixels, as_pixels
from anyloader.transforms._base import Effects, Field, Transform, as_names, require_field
from anyloader.transforms._compose import Compose, TransformLike
from anyloader.transforms._image.objects import per_box_fields
from anyloader.transforms._image.targets import Targets, annotations_of, named_targets


class Views(Transform):
    """Replace the image by one field for each view, each with draws of its own.

    A view's transforms get a sample of only the image and its annotations, and find the image as
    "image" (or "video", if that is its name). It becomes the field with the view's name, and any
    other field, such as "mask", becomes "<view>_mask".

    Args:
        views: For each view's name, its transforms.
        field: The image, and then any other fields that the views take.

    Examples:
        >>> views = T.Views({"large": T.RandomResizedCrop(32), "small": T.RandomResizedCrop(8)})
        >>> {name: view.shape for name, view in views(image).items()}
        {'large': (32, 32, 3), 'small': (8, 8, 3)}
    """

    _uses_pixels = True

    def __init__(
        self, views: Mapping[str, TransformLike | Iterable[TransformLike]], *, field: Field = None
    ) -> None:
        if not isinstance(views, Mapping) or not views or not all(type(n) is str for n in views):
            raise TypeError('Views takes names and transforms: Views({"a": [...], "b": [...]}).')
        self.field = field
        self.views = {
            name: Compose(steps if isinstance(steps, Iterable) else [steps])
            for name, steps in views.items()
        }
        self._salts = {name: make_key("view", name) for name in views}
        for step in self._walk():
            if step._batch_stage() is not None:
                raise ValueError(
                    f"{step} works on whole batches, so it cannot be part of a view. Put it "
                    "after Views, with field= naming the view."
                )

    def effects(self) -> Effects:
        inner, names = Effects._of_all(self.views.values(), draws=False), as_names(self.field) or ()
        kinds = ANNOTATIONS if names else ANNOTATIONS | PICTURES
        return replace(inner, reads=names, writes=(*names, *self.views), kinds=kinds)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        context = rng.context
        targets = self._targets(sample, context.kinds)
        first = next(iter(targets))
        main = "video" if first == "video" else "image"
        given, shared, kinds = {}, {}, FieldKinds({}, {}, context.kinds.keypoint_pairs)
        for name, kind in targets.items():
            inner, value = main if name == first else name, read_field(sample, name)
            remove_field(sample, name)
            if isinstance(value, Pixels):
                value = value._as_kind(kind)
                shared[inner] = Shared(value._normalize(None))
                value = shared[inner].pixels(value._affine)
            given[inner] = value
            kinds = kinds if inner == main else kinds.declare({inner: kind})
        key, made = rng.bits(), {}
        context.kinds = context.kinds.without(targets)
        for view, steps in self.views.items():
            own = replace(context, kinds=kinds)
            result = steps.transform(dict(given), Rng(key ^ self._salts[view], own))
            for inner, value in result.items():
                name = view if inner == main else f"{view}_{inner}"
                if name in sample or name in made:
                    raise PipelineError(
                        f"Views would overwrite the field {name!r}. Give the view another name."
                    )
                made[name] = value
                if known := own.kinds.of(inner):
                    context.kinds = context.kinds.declare({name: known}, owner=view)
        if main in shared:
            shared[main].narrow_to([v for _, v in leaves(made) if isinstance(v, Pixels)])
        return {**made, **sample}

    def _targets(self, sample: Sample, kinds: FieldKinds) -> Targets:
        """The fields that each view gets. One that `field` names is included, whatever it holds."""
        names = as_names(self.field)
        visual = names and tuple(n for n in names if _is_visual(require_field(sample, n, "Views")))
        targets = named_targets("Views", visual or names, sample, kinds, moves=True)
        size = as_pixels(require_field(sample, next(iter(targets)), "Views"), "Views").size
        others: Targets = {name: "plain" for name in names or () if name not in targets}
        targets |= others | annotations_of("Views", targets | others, sample, kinds, size)
        # Each view drops the objects that leave it, so it needs their fields too.
        if "boxes" in targets.values():
            for name in per_box_fields(sample, kinds, targets):
                targets.setdefault(name, "per_box")
        return targets

    def _children(self) -> tuple[Transform, ...]:
        return tuple(self.views.values())

    def __repr__(self) -> str:
        return f"Views({ {name: list(steps.transforms) for name, steps in self.views.items()} })"


def _is_visual(value: Any) -> bool:
    """Whether it may be pixels or rows of coordinates, and not a label or a caption."""
    if isinstance(value, list | tuple):
        return not value or not is_flat_list(list(value))
    return isinstance(value, np.ndarray | Pixels) and (len(value.shape) > 1 or value.shape == (0,))
