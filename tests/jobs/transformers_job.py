"""The Hugging Face Trainer on one and on two processes, killed and resumed.

Each run is a fork of this process, so that transformers is imported only once.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch.distributed as dist

from tests.jobs import transformers_parts as parts
from tests.jobs.common import die, report


def run(place, name, rank, count, resumes):
    folder = place / name
    folder.mkdir(exist_ok=True)
    options = {"per_device_train_batch_size": 4 // count, "per_device_eval_batch_size": 4}
    if count > 1:
        sizes = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({key: str(value) for key, value in sizes.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # A file is the store.
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        options["ddp_backend"] = "gloo"
    trainer = parts.trainer(folder, **options)
    model = trainer.model

    def stop(step):
        if step == parts.KILLED_AT:
            report(folder, rank, {"seen": model.seen})
            trainer.accelerator.wait_for_everyone()
            die()

    if resumes is None:
        trainer.add_callback(parts.AfterStep(stop))
    trainer.train(resumes and str(place / resumes / f"checkpoint-{parts.SAVED_AT}"))
    results = {"seen": model.seen, "weights": model.weights.detach(), "predicted": {}}
    for size in parts.EVALUATED:
        trainer.data_collator = parts.stack if size % 2 else parts.default_data_collator
        results["predicted"][size] = tuple(trainer.predict(parts.data(size)))
    report(folder, rank, results)


def launch(place, name, count, resumes=None):
    fork = multiprocessing.get_context("fork").Process
    ranks = [fork(target=run, args=(place, name, r, count, resumes)) for r in range(count)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(200)
        each.kill()
        print(name, "ended with", each.exitcode, file=sys.stderr)


if __name__ == "__main__":
    place = Path(sys.argv[1])
    launch(place, "killed on 1", 1)
    launch(place, "killed on 2", 2)
    for before, after in parts.RESUMED:
        launch(place, f"from {before} to {after}", after, f"killed on {before}")
