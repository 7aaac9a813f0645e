"""Several augmented views of one image, from one decode."""

from collections.abc import Iterable, Mapping

from anyloader.core.errors import PipelineError
from anyloader.core.randomness import Rng, make_key
from anyloader.core.trees import Sample, leaves
from anyloader.media.derived import Shared
from anyloader.media.pixels import Pixels
from anyloader.transforms.base import Field, Transform, image_fields, require_field
from anyloader.transforms.compose import Compose, TransformLike


class Views(Transform):
    """Replace the image by one field for each view, each with draws of its own.

    A view's transforms get a sample of only the fields in `field`, and find the first of them
    as "image" (or "video", if that is its name). It becomes the field with the view's name, and
    any other, such as "mask", becomes "<view>_mask". Without `field`, "boxes" go with the image.
    """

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
        for step in self.walk():
            if step.batch_stage() is not None:
                raise ValueError(
                    f"{step} works on whole batches, so it cannot be part of a view. Put it "
                    "after Views, with field= naming the view."
                )

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        first, *others = image_fields(self.field, sample)
        if self.field is None and "boxes" in sample:
            others.append("boxes")
        main = "video" if first == "video" else "image"
        given, shared = {}, {}
        for name, inner in ((first, main), *zip(others, others, strict=True)):
            value = require_field(sample, name, "Views")
            del sample[name]
            if isinstance(value, Pixels):
                shared[inner] = Shared(value.normalize(None))
                value = shared[inner].pixels(value.affine)
            given[inner] = value
        key, made = rng.bits(), {}
        for view, steps in self.views.items():
            result = steps.transform(dict(given), Rng(key ^ self._salts[view], rng.params))
            for inner, value in result.items():
                name = view if inner == main else f"{view}_{inner}"
                if name in sample or name in made:
                    raise PipelineError(
                        f"Views would overwrite the field {name!r}. Give the view another name."
                    )
                made[name] = value
        if main in shared:
            shared[main].narrow_to([v for _, v in leaves(made) if isinstance(v, Pixels)])
        return {**made, **sample}

    def children(self) -> tuple[Transform, ...]:
        return tuple(self.views.values())

    def __repr__(self) -> str:
        return f"Views({ {name: list(steps.transforms) for name, steps in self.views.items()} })"
