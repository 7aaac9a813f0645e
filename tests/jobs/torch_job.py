"""Under torchrun with two ranks: `first FOLDER` ends by being killed, `second FOLDER` resumes."""

import sys
from functools import partial
from itertools import islice
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist

from anyloader._loader import agreement
from anyloader.adapters.lightning import DataModule
from anyloader.adapters.torch import DataLoader, gather
from tests.helpers import indices, numbers
from tests.jobs.common import (
    EPOCHS,
    KILLED_AT,
    SAVED_AT,
    TRAINING,
    die,
    error_of,
    initial_weights,
    report,
    samples,
)
from tests.jobs.lightning_parts import Model, saving, trainer

Local = partial(DataLoader, num_workers=0)


def plain(rank, early):
    epochs = []
    for epoch in range(EPOCHS):
        early.sampler.set_epoch(epoch)
        epochs += list(early)
    own = [dist.new_group([each]) for each in range(2)][rank]  # As with tensor parallelism of 2.
    weights = torch.from_numpy(initial_weights())

    def evaluate(count, **options):
        return gather(
            (batch, {"logits": batch["image"].flatten(1) @ weights, "name": batch["name"]})
            for batch in Local(samples(count), global_batch_size=8, **options)
        )

    alike = Local(numbers(21), 4, process_group=own)
    return {
        "batches": epochs,
        "attributes": [len(early), early.batch_size, len(early.sampler), early.sampler.rank],
        "short": evaluate(21),
        "pad": evaluate(21, last_batch="pad", shuffle=False),
        "one sample": evaluate(1, last_batch="pad"),
        "own group": indices(alike),
        "own group gathered": gather((batch, batch["x"]) for batch in alike).tolist(),
    }


def disagreements(rank):
    def train(loader):
        for _ in loader:
            dist.barrier()

    def error(data=None, epoch=0, **options):
        loader = Local(data or numbers(64), **{"batch_size": 4, "shuffle": True, **options})
        loader.set_epoch(epoch)
        return error_of(lambda: train(loader))

    agreement.PATIENCE_SECONDS = 60  # However busy the machine is.
    found = {
        "seed": error(seed=rank),
        "dataset": error(numbers(64 + 8 * rank)),
        "batch size": error(batch_size=4 + 4 * rank),
        "epoch": error(epoch=rank),
        "shuffle": error(shuffle=bool(rank)),
        "last_batch": error(drop_last=bool(rank)),
        "position": error(consumed_samples=8 * rank),
    }
    # Each rank makes its loader at a line of its own.
    found["lines"] = (
        error(seed=5)
        if rank
        else error_of(lambda: train(Local(numbers(64), 4, shuffle=True, seed=6)))
    )
    agreement.PATIENCE_SECONDS = 0.05
    loader = Local(numbers(64), 4, shuffle=True)
    if rank == 0:  # Alone, it peeks, and it walks through a loader that the other does not make.
        next(iter(loader)), list(Local(numbers(9), 2, seed=7))
    dist.barrier()
    loader.set_epoch(3)
    found["alone"] = error_of(lambda: train(loader))
    if rank == 0:
        list(loader)
    dist.barrier()
    batches = iter(loader)  # Rank 0 is now an epoch ahead.
    for _ in range(4):
        failed = torch.tensor(bool(message := error_of(lambda: next(batches))), dtype=torch.int32)
        found["ahead"] = found.get("ahead") or message
        dist.all_reduce(failed)
    return found


def rates(accelerator, kind, is_sized_first=None):
    """The learning rates of an epoch, with a scheduler that is sized before or after `prepare`."""
    accelerator.free_memory()
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 1.0)
    loader = kind(numbers(40), batch_size=4)
    if is_sized_first or kind is not Local:
        steps = len(loader)
    else:
        loader = accelerator.prepare(loader)
        steps = len(loader) * accelerator.num_processes
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    optimizer, loader, scheduler = accelerator.prepare(optimizer, loader, scheduler)
    return [optimizer.step() or scheduler.step() or scheduler.get_last_lr()[0] for _ in loader]


def accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    made = Local(samples(40), **TRAINING)
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), made)
    batches, synced = [], []
    for _ in range(EPOCHS):
        for batch in loader:
            with accelerator.accumulate(model):
                batches.append(batch), synced.append(accelerator.sync_gradients)
            if len(batches) == SAVED_AT:
                accelerator.save_state(folder / "accelerate")
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "accelerate")
    resumed = [*loader, *loader]
    gathered = []
    for count, rule in ((21, "pad"), (21, None), (17, None)):
        evaluation = accelerator.prepare(Local(numbers(count), 4, last_batch=rule))
        gathered += [accelerator.gather_for_metrics(batch)["x"] for batch in evaluation]
    return {
        "rates": [rates(accelerator, kind) for kind in (torch.utils.data.DataLoader, Local)],
        "sized early": error_of(lambda: rates(accelerator, Local, is_sized_first=True)),
        "same": loader is made,
        "batches": batches,
        "synced": synced,
        "resumed": resumed,
        "gathered": torch.cat(gathered).tolist(),
    }


def fabric(folder):
    fabric = L.Fabric(accelerator="cpu", devices=2)
    fabric.launch()
    loader = fabric.setup_dataloaders(Local(samples(40), **TRAINING))
    batches = [*loader, *islice(loader, SAVED_AT - len(loader))]
    fabric.save(folder / "fabric.ckpt", {"loader": loader})
    loader = fabric.setup_dataloaders(Local(samples(40), **TRAINING))
    fabric.load(folder / "fabric.ckpt", {"loader": loader})
    return [*batches, *loader, *loader]


def evaluation(rank):
    model, both = Model(), trainer(devices=2)
    loader = Local(samples(21), 4)
    both.validate(model, loader, verbose=False), both.test(model, loader, verbose=False)
    found = {"predicted": both.predict(model, loader)}
    if rank == 0:  # While the process group is still there.
        one = L.pytorch.strategies.SingleDeviceStrategy()
        trainer(strategy=one).test(model, loader, verbose=False)
    dist.barrier()

    class TensorParallel(L.pytorch.strategies.DDPStrategy):
        distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}  # noqa: RUF012

    found["replicas"] = trainer(devices=2, strategy=TensorParallel()).predict(model, loader)
    overfitted = Model()
    trainer(devices=2, overfit_batches=2, max_epochs=2).fit(
        overfitted, Local(samples(40), **TRAINING)
    )
    return found | {"evaluations": model.evaluations, "overfitted": indices(overfitted.seen)}


def datamodule(folder):
    """Stopped in mid-epoch, resumed from the checkpoint that Lightning then saves, and tested."""
    sets = {"train": samples(40), "val": samples(21), "test": samples(9)}
    model, two = Model(), partial(trainer, devices=2, num_sanity_val_steps=0)
    stopped = two(max_steps=SAVED_AT, callbacks=[saving(folder / "datamodule")])
    stopped.fit(model, DataModule(sets, num_workers=0, **TRAINING))
    module, resumed = DataModule(sets, num_workers=0, **TRAINING), two(max_epochs=EPOCHS)
    resumed.fit(model, module, ckpt_path=folder / "datamodule" / f"step={SAVED_AT}.ckpt")
    resumed.test(model, module, verbose=False)
    predicted = resumed.predict(model, module)
    return {"seen": model.seen, "evaluations": model.evaluations, "predicted": predicted}


def fit(model, checkpoint=None, workers=0, callbacks=()):
    training = DataLoader(samples(40), num_workers=workers, **TRAINING)
    trainer(devices=2, max_epochs=EPOCHS, callbacks=list(callbacks)).fit(
        model, training, Local(samples(21), 4), ckpt_path=checkpoint
    )
    return {"seen": model.seen, "losses": model.losses, "evaluations": model.evaluations}


def first(folder):
    early = Local(samples(40), **TRAINING)
    assert len(early) == 5
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {"plain": plain(rank, early), "errors": disagreements(rank)}
    results |= {"accelerate": accelerate(folder), "fabric": fabric(folder)}
    results |= {"evaluation": evaluation(rank), "datamodule": datamodule(folder)}

    def after_step(model):
        if model.global_step == KILLED_AT:
            report(folder, rank, results | {"fit": {"seen": model.seen, "losses": model.losses}})
            dist.barrier()
            die()

    fit(Model(after_step), workers=1, callbacks=[saving(folder, every_n_train_steps=SAVED_AT)])


def second(folder):
    """Here Lightning makes the process group."""
    names = {"two": f"step={SAVED_AT}.ckpt", "one": f"alone/step={SAVED_AT}.ckpt"}
    results = {saved_by: fit(Model(), folder / name) for saved_by, name in names.items()}
    report(folder / "resumed", dist.get_rank(), results)


if __name__ == "__main__":
    {"first": first, "second": second}[sys.argv[1]](Path(sys.argv[2]))
