"""The Hugging Face `Trainer` over anyloader's datasets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from anyloader._core.errors import is_samples_fault, needs_extra

with needs_extra("transformers"):
    import torch
    import transformers
    from accelerate.utils import gather_object, recursively_apply
    from transformers.trainer_callback import ExportableState

from anyloader._dataset.dataset import Dataset
from anyloader._orders.packed import PackedSequences
from anyloader.adapters._trainers import internals
from anyloader.adapters._trainers.accelerate import AcceleratorLink, gather_uneven
from anyloader.adapters._trainers.collators import Rows, collate_rows, rows_of_batch
from anyloader.adapters._trainers.losses import cross_entropy, needs_cross_entropy
from anyloader.adapters.torch import DataLoader

__all__ = ["Trainer", "TrainerMixin"]

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):
    """Makes a subclass of `transformers.Trainer` load anyloader's datasets with anyloader.

    Put it before the subclass: `class Mine(TrainerMixin, Seq2SeqTrainer)`. `Trainer` describes
    what it does. Datasets of any other kind are loaded as the subclass would load them.

    Attributes:
        compute_loss_func: The Trainer's own. It becomes cross entropy if the dataset turns class
            numbers into probabilities, as MixUp does, and the model would misread those.
        gather_function: The Trainer's own. During an evaluation it leaves out filler rows.

    Examples:
        >>> from transformers import Seq2SeqTrainer
        >>> class AnyloaderSeq2SeqTrainer(TrainerMixin, Seq2SeqTrainer):
        ...     pass
    """

    gather_function: Callable[[Any], Any]
    compute_loss_func: Callable[..., Any] | None

    def get_train_dataloader(self) -> torch.utils.data.DataLoader[Any]:
        """The training batches. Each loop over them goes on where the last one stopped."""
        if not isinstance(data := self.train_dataset, Dataset):
            return super().get_train_dataloader()
        args, options = self.args, dict(data.defaults)
        # The first of these arguments is that of transformers 5, and the second that of 4.
        strategy = getattr(args, "train_sampling_strategy", "random")
        if strategy not in ("random", "sequential") or getattr(args, "group_by_length", False):
            raise ValueError(
                "The Trainer's own grouping by length does not apply to an anyloader dataset. "
                "Leave that argument out, and pass data.with_defaults(order=al.LengthBuckets(...))."
            )
        if options.get("on_error") == "mask":
            raise ValueError(
                'The Trainer cannot leave out the rows that on_error="mask" marks. For training, '
                'pass data.with_defaults(on_error="replace").'
            )
        is_stock_loss = type(self).compute_loss is transformers.Trainer.compute_loss
        if is_stock_loss and not self.compute_loss_func and needs_cross_entropy(self.model, data):
            self.compute_loss_func = cross_entropy
        drops = options.get("drop_last") or options.get("last_batch") == "drop"
        loader, finish = self._loader_for(
            data,
            "training",
            # transformers 4 would take the checkpoint's size, even on other numbers of processes.
            batch_size=self._train_batch_size
            if args.auto_find_batch_size
            else args.train_batch_size,
            shuffle=strategy == "random",
            last_batch="drop" if drops or args.dataloader_drop_last else "short",
            num_epochs=None,
        )
        schedule = loader._bind().sampler.schedule
        if not schedule.endless:
            try:
                schedule.check(0, 0)
            except ValueError as error:
                error.add_note("With the Trainer, pass dataloader_drop_last=True.")
                raise
            steps = loader.steps_per_epoch
        elif args.max_steps > 0:
            steps = args.max_steps * args.gradient_accumulation_steps
        else:
            raise ValueError("The order of train_dataset never ends, so it needs max_steps.")
        if not any(isinstance(each, LoaderPosition) for each in self.callback_handler.callbacks):
            self.add_callback(LoaderPosition())
        # A stock loader, since the Trainer resumes by making a copy that skips some steps. Here
        # a step is only a number, so skipping one loads nothing.
        return torch.utils.data.DataLoader(
            _Stream(loader, finish),
            batch_sampler=[[step] for step in range(steps)],
            collate_fn=itemgetter(0),
        )

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """The batches of `eval_dataset`, which is a dataset or its name, in dataset order."""
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        if not isinstance(data, Dataset):
            return super().get_eval_dataloader(eval_dataset)
        if not self.args.dataloader_persistent_workers:
            return self._evaluation(data, keeps_workers=False)
        kept, name = self._kept_evaluations, eval_dataset if isinstance(eval_dataset, str) else None
        if name not in kept or kept[name].dataset is not data:
            kept[name] = self._evaluation(data, keeps_workers=True)
        return kept[name]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """The batches of `test_dataset`, in dataset order. A bad sample is always an error."""
        if not isinstance(test_dataset, Dataset):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation(test_dataset, keeps_workers=False, needs_every_row=True)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the Trainer's own loop, gathering only the rows that are samples."""
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        usual = self.gather_function
        self.gather_function = partial(dataloader.gather, self.args.eval_use_gather_object)
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.gather_function = usual

    @cached_property
    def _kept_evaluations(self) -> dict[str | None, "_Evaluation"]:
        return {}

    def _evaluation(
        self, data: Dataset, keeps_workers: bool, needs_every_row: bool = False
    ) -> "_Evaluation":
        masks = data.defaults.get("on_error", "raise") != "raise" and not needs_every_row
        loader, finish = self._loader_for(
            data,
            "evaluation",
            batch_size=self.args.eval_batch_size,
            shuffle=False,
            last_batch="pad",
            num_epochs=1,
            order=None,
            on_error="mask" if masks else "raise",
            consumed_samples=0,
            persistent_workers=keeps_workers,
        )
        alike = internals.Prepared(self.accelerator).alike()
        is_copy = self.accelerator.process_index % alike > 0
        return _Evaluation(
            loader, finish, data, self.args.eval_batch_size, is_copy, needs_every_row
        )

    def _loader_for(
        self, data: Dataset, purpose: str, **options: Any
    ) -> tuple[DataLoader, Callable[[Any], Rows]]:
        """A loader, and the function that turns its batches into the model's inputs."""
        needed = ("_get_collator_with_removed_columns", "_train_batch_size", "gather_function")
        internals.check("transformers", self, *needed)
        args = self.args
        options["seed"] = args.seed if args.data_seed is None else args.data_seed
        if data.defaults.get("workers") is None:
            usual = data.defaults.get("num_workers", 0)
            options["num_workers"] = args.dataloader_num_workers or usual
        if args.dataloader_prefetch_factor:
            options["prefetch_factor"] = args.dataloader_prefetch_factor
        collator = self.data_collator
        is_packed = isinstance(options.get("order", data.defaults.get("order")), PackedSequences)
        only_pads = is_packed and type(collator) is transformers.DataCollatorWithPadding
        if only_pads or collator is transformers.default_data_collator:
            collator = data.defaults.get("collate_fn")
        if collator is None:  # The loader's own collation is faster, and MixUp needs it.
            keep_used = self._get_collator_with_removed_columns(itemgetter(0), purpose)
            finish: Callable[[Any], Rows] = partial(rows_of_batch, keep_used)
        else:
            collator = partial(
                collate_rows, self._get_collator_with_removed_columns(collator, purpose)
            )
            finish = Rows._make
        loader = DataLoader(data, collate_fn=collator, as_tuple=None, with_index=True, **options)
        loader._link = AcceleratorLink(loader, self.accelerator)
        return loader, finish


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, with the same arguments, for anyloader's datasets.

    Training gets a new order and new augmentations in every epoch. Each checkpoint holds the
    loader's position, and `train(resume_from_checkpoint=...)` goes on with the next sample without
    loading the earlier ones. `evaluate` and `predict` count each sample once, in dataset order.

    Batch sizes, workers, `data_seed` or `seed`, and `dataloader_drop_last` come from the
    `TrainingArguments`. Other loader arguments, such as `order` and `on_error`, come from
    `data.with_defaults(...)`. The model never gets the fields `index` and `valid`.

    A `data_collator` runs in the workers, on samples whose arrays are NumPy's. Without one, the
    loader stacks the samples itself and `label` becomes `labels`, as with `default_data_collator`.

    Examples:
        >>> from transformers import ResNetConfig, ResNetForImageClassification, TrainingArguments
        >>> config = ResNetConfig(num_labels=3, hidden_sizes=[8], depths=[1])
        >>> steps = T.RandomResizedCrop(32), T.Normalize(0.5, 0.5), T.ChannelsFirst()
        >>> train = al.image_folder("photos").map(*steps).rename(image="pixel_values")
        >>> arguments = TrainingArguments("runs", max_steps=2, report_to="none")
        >>> trainer = Trainer(ResNetForImageClassification(config), arguments, train_dataset=train)
        >>> print("Steps:", trainer.train().global_step)
        {...Steps: 2
    """


class _Stream(torch.utils.data.Dataset[Any]):
    """Gives the next training batch, whichever step is asked for."""

    def __init__(self, loader: DataLoader, finish: Callable[[Any], Rows]) -> None:
        self.loader, self._finish = loader, finish
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader.dataset)  # The Trainer reports this as the number of examples.

    def __getitem__(self, step: int) -> Any:
        self._batches = self._batches or iter(self.loader)
        return self._finish(next(self._batches)).inputs

    def close(self) -> None:
        self._batches = None
        self.loader.close()


class LoaderPosition(transformers.TrainerCallback, ExportableState):
    """Keeps the training loader's state in each checkpoint's trainer_state.json."""

    saved: Mapping[str, Any] | None = None

    def state(self) -> dict[str, Any]:
        return {"args": {}, "attributes": {"saved": self.saved}}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        stored = state.stateful_callbacks.setdefault(type(self).__name__, {})
        if (stream := _stream_in(kwargs)) is None:
            return
        if state.global_step and args.ignore_data_skip:
            stream.loader.set_epoch(state.global_step // _updates(args, kwargs))
        elif state.global_step:
            if (saved := stored.get("attributes", {}).get("saved")) is None:
                raise ValueError(
                    "This checkpoint was made with another loader, so the place in the data is not "
                    "known. Pass ignore_data_skip=True to start its epoch again."
                )
            try:
                stream.loader.load_state_dict(saved)
            except ValueError as error:
                error.add_note("With the Trainer, ignore_data_skip=True leaves the state out.")
                raise
        self.saved = stream.loader.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (stream := _stream_in(kwargs)) is not None:
            self.saved = stream.loader.state_dict()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (stream := _stream_in(kwargs)) is not None:
            stream.close()


def _stream_in(hook_arguments: Mapping[str, Any]) -> _Stream | None:
    dataset = getattr(hook_arguments["train_dataloader"], "dataset", None)
    return dataset if isinstance(dataset, _Stream) else None


def _updates(args: Any, hook_arguments: Mapping[str, Any]) -> int:
    """The optimizer's steps in an epoch."""
    return -(-len(hook_arguments["train_dataloader"]) // args.gradient_accumulation_steps)


@dataclass
class _Evaluation:
    """One pass over a dataset, which knows how many of the latest batch's rows count."""

    loader: DataLoader
    finish: Callable[[Any], Rows]
    dataset: Dataset
    batch_size: int
    is_copy: bool  # Another process has the same rows, as under tensor parallelism.
    needs_every_row: bool  # As predictions do, which are matched to samples by their place.
    _count: int = 0

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self.loader.set_epoch(0)  # Random transforms draw the same in every evaluation.
        try:
            for batch in self.loader:
                inputs, count = self.finish(batch)
                self._count = 0 if self.is_copy else count
                yield inputs
        except Exception as error:
            if self.needs_every_row and is_samples_fault(error):
                error.add_note(
                    "on_error does not apply to predict, whose rows would then no longer line up "
                    "with the samples. Leave the sample out with data.subset or data.filter."
                )
            raise

    def gather(self, as_objects: bool, outputs: Any) -> Any:
        """The outputs of all processes for the samples of the latest step."""

        def counted(tensor: torch.Tensor) -> torch.Tensor:
            tensor = torch.atleast_1d(tensor)
            # The Trainer repeats the loss to a full batch, so that it can weigh it by rows.
            is_too_long = len(tensor) == self.batch_size or not self._count
            return tensor[: self._count] if is_too_long else tensor

        if as_objects:
            is_tensor = isinstance(outputs, torch.Tensor)
            rows = counted(outputs) if is_tensor else outputs if self._count else []
            return gather_object(list(rows))
        return gather_uneven(recursively_apply(counted, outputs))
