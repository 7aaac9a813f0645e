"""`al.preview`: any step of any epoch, as the model gets it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anyloader._batch.collate import CollateError
from anyloader._core.errors import check_integer
from anyloader._dataset.defaults import override
from anyloader._dataset.wrap import Indexable, wrap
from anyloader._inspection.cards import make_card, split_rows
from anyloader._inspection.sheet import ContactSheet
from anyloader._loader.loader import Loader

_USUAL_BATCH_SIZE = 16
# A batch with one of these has several samples, or several pictures, in a row.
_UNEVEN = {"cu_seqlens", "image_row", "image_mask", "video_row", "video_mask"}


def preview(
    data: Indexable | Loader[Any],
    step: int = 0,
    epoch: int | None = None,
    *,
    rows: int = 64,
    **options: Any,
) -> ContactSheet:
    """Show one batch as a sheet of pictures, with its labels, captions and annotations.

    A `collate_fn` is left out, and samples that cannot be stacked are shown as they are.

    Args:
        data: A loader of any framework, or a dataset.
        step: The step whose global batch is shown, as in `Loader.batch_at`.
        epoch: The epoch from which `step` counts, as in `Loader.batch_at`.
        rows: The most rows to show.
        **options: Loader arguments, such as `batch_size` and `shuffle`.

    Returns:
        A sheet that shows itself in a notebook. Its `save(path)` writes a .png or an .html file.

    Examples:
        >>> al.preview(al.image_folder("photos"), batch_size=4, shuffle=True).save("batch.png")
    """
    check_integer("rows", rows, 1)
    if isinstance(data, Loader):
        epoch = data._named_epoch if epoch is None else epoch
        data = data._as_one_process()
    data = wrap(data)
    options = override(override({"batch_size": _USUAL_BATCH_SIZE}, data.defaults), options)
    here = {"num_workers": 0, "as_tuple": None, "collate_fn": None, "with_index": True}
    options = override(options, here)
    samples = None
    if not any(stage.lists_rows for each in data._reader.steps() if (stage := each._batch_stage())):
        with suppress(CollateError):
            batch = Loader(data, **options).batch_at(step, epoch)
            if not isinstance(batch, Mapping) or "index" not in batch:
                raise TypeError(
                    "This step comes from a dataset of the mix with its own collate_fn, so "
                    "its samples cannot be shown. Preview that dataset by itself."
                )
            if not batch.keys() & _UNEVEN:
                samples = split_rows(batch)
    if samples is None:
        # Any transform makes a wrapped dataset give dicts, and this one changes nothing.
        options["collate_fn"] = list
        samples = Loader(data.rename(), **options).batch_at(step, epoch)
    packs = (each if isinstance(each, list) else [each] for each in samples[:rows])
    cards = [make_card(data, row, sample) for row, pack in enumerate(packs) for sample in pack]
    shown = f"{rows} of {len(samples)}" if rows < len(samples) else len(samples)
    title = f"Step {step} from epoch {epoch or 0}, {shown} rows: {data.source!r}"
    return ContactSheet(title, cards)
