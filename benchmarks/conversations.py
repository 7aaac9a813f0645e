"""Conversations with photos, packed text, and the planning of packs."""

from __future__ import annotations

import io
import json
import resource
import tarfile
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import anyloader as al
from benchmarks import harness

TOKENIZER, IMAGE_TOKEN = "HuggingFaceTB/SmolLM2-135M-Instruct", "<file_sep>"
LENGTH, ROWS, BUFFER = 2048, 8, 1000
WORDS = "the small bird sits on a branch near some water and looks at two people".split()  # noqa: SIM905


def lengths(count: int, median: int = 300) -> np.ndarray:
    sizes = np.random.default_rng(0).lognormal(np.log(median), 1, count)
    return sizes.astype(np.int32).clip(2, LENGTH)


def with_photos(folder: Path, scratch: Path, options: Any) -> None:
    """Two questions about one photo, as 256 patches at its own aspect ratio and 64 tokens."""
    rng, rows = np.random.default_rng(0), []
    for photo in sorted(p for p in folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg")):
        texts = [" ".join(rng.choice(WORDS, count)) for count in (12, 60, 12, 60)]
        texts[0] = f"<image>\n{texts[0]}"
        turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        rows.append({"image": str(photo.resolve()), "messages": turns})
    (path := scratch / "chats.json").write_text(json.dumps(rows * 8))

    def data() -> al.Dataset:
        chat = {"tokenizer": TOKENIZER, "image_token": IMAGE_TOKEN, "image_tokens": 64}
        return al.recipes.conversations(path, max_length=512, pack=False, **chat).train

    def processor() -> Iterable[int]:
        import torch
        import transformers
        from PIL import Image

        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
        images = transformers.Siglip2ImageProcessor()

        def collate(batch: list[Any]) -> Any:
            """What a model's processor does. It finds no answers, which would take longer."""
            texts = [tokenizer.apply_chat_template(r["messages"], tokenize=False) for r in batch]
            texts = [text.replace("<image>", IMAGE_TOKEN * 64) for text in texts]
            made = tokenizer(texts, padding="max_length", max_length=512, return_tensors="pt")
            photos = [Image.open(row["image"]).convert("RGB") for row in batch]
            return {**made, **images(photos, return_tensors="pt")}

        loader = torch.utils.data.DataLoader(
            rows * 8,
            16,
            True,
            num_workers=options.workers,
            collate_fn=collate,
            drop_last=True,
            persistent_workers=options.workers > 0,
        )
        while True:
            yield from (len(batch["input_ids"]) for batch in loader)

    ours = harness.through("torch", data, batch_size=16, num_workers=options.workers)
    peers = {"Hugging Face processor": processor}
    harness.compare("Conversations with photos", {"anyloader": ours}, peers, options)


def _anyloader(path: Path, workers: int) -> Iterable[np.ndarray]:
    options = {"order": al.PackedSequences(LENGTH), "num_epochs": None, "num_workers": workers}
    return (batch["segment_ids"] for batch in al.Loader(al.table(path), ROWS, True, **options))


def _grain(samples: list[Any], workers: int) -> Iterable[np.ndarray]:
    import grain

    data = grain.MapDataset.source(samples).shuffle(0).repeat()
    data = data.to_iter_dataset(grain.ReadOptions(0, 0))
    data = grain.experimental.FirstFitPackIterDataset(
        data, length_struct={"tokens": LENGTH}, num_packing_bins=128
    ).batch(ROWS)
    data = data.mp_prefetch(grain.MultiprocessingOptions(workers, 8)) if workers else data
    return (batch["tokens_segment_ids"] for batch in data)


def _zephon(samples: list[Any], workers: int) -> Iterable[np.ndarray]:
    from zephon import Pipeline
    from zephon.io import Dataset, InMemoryShard
    from zephon.work import StaticMixtureWorkSource

    shard = InMemoryShard([{"input_ids": each["tokens"]} for each in samples])
    data = [Dataset.from_dict("text", {0: shard})]
    order = {"shuffle_within_shard": True, "exhausted_policy": "repeat", "stop_after_passes": None}
    source = StaticMixtureWorkSource(data, {"text": 1.0}, **order)
    for batch in Pipeline(source).pack_flat(LENGTH, num_bins=128, pad_token_id=0).batch(ROWS):
        yield np.stack([record.payload["input_ids"] for record in batch.records])


def _energon(folder: Path, workers: int) -> Iterable[np.ndarray]:
    from megatron import energon

    class Packer(energon.TaskEncoder):
        """Energon leaves packing to its users. This is first fit, longest first."""

        cookers = (energon.Cooker(energon.stateless(lambda sample: {"tokens": sample["npy"]})),)

        def select_samples_to_pack(self, samples: list[Any]) -> list[list[Any]]:
            packs: list[list[Any]] = [[] for _ in samples]
            room = np.full(len(samples), LENGTH)
            for sample in sorted(samples, key=lambda each: -len(each["tokens"])):
                packs[row := int((room >= len(sample["tokens"])).argmax())].append(sample)
                room[row] -= len(sample["tokens"])
            return [pack for pack in packs if pack]

        @energon.stateless
        def pack_selected_samples(self, samples: list[Any]) -> dict[str, Any]:
            tokens = np.concatenate([each["tokens"] for each in samples])
            return {"tokens": np.pad(tokens, (0, LENGTH - len(tokens)))}

        def batch(self, samples: list[Any]) -> dict[str, Any]:
            return {"tokens": np.stack([each["tokens"] for each in samples])}

    if not (folder / ".nv-meta").exists():
        energon.BaseWebdatasetFactory.prepare_dataset(
            folder, ["text.tar"], split_parts_ratio=[("train", 1)], workers=1
        )
        kind = "__module__: megatron.energon\n__class__: CrudeWebdataset\n"
        (folder / ".nv-meta" / "dataset.yaml").write_text(kind)
    data = energon.get_train_dataset(
        folder,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=workers),
        batch_size=ROWS,
        packing_buffer_size=BUFFER,
        shuffle_buffer_size=BUFFER,
        max_samples_per_sequence=100,
        task_encoder=Packer(),
    )
    return (batch["tokens"] for batch in energon.get_loader(data))


def packed_text(scratch: Path, options: Any) -> None:
    """Tokenized texts of log-normal lengths. Grain and Zephon get theirs from memory."""
    import pyarrow as pa

    sizes = lengths(20_000)

    def samples() -> list[Any]:
        return [{"tokens": np.arange(1, size + 1, dtype=np.int32)} for size in sizes]

    table = pa.Table.from_pylist(samples())
    with pa.ipc.new_file(scratch / "text.arrow", table.schema) as file:
        file.write(table)
    with tarfile.open(scratch / "text.tar", "w") as tar:
        for number, sample in enumerate(
            samples() if harness.is_chosen(["Energon"], options) else ()
        ):
            np.save(data := io.BytesIO(), sample["tokens"])
            (member := tarfile.TarInfo(f"{number}.npy")).size = data.tell()
            tar.addfile(member, io.BytesIO(data.getvalue()))

    def counted(name: str, batches: Any) -> Iterable[int]:
        used = 0
        for number, batch in enumerate(batches(), 1):
            used += (count := int(np.count_nonzero(batch)))
            if number == 400:
                print(f"{name}: rows are {used / (number * ROWS * LENGTH):.2%} full", flush=True)
            yield count

    ways = {"anyloader": lambda n: _anyloader(scratch / "text.arrow", n)}
    ways |= {"Grain": lambda n: _grain(samples(), n), "Energon": lambda n: _energon(scratch, n)}
    streams = {
        f"{name}, {n} workers": partial(way, n)
        for name, way in ways.items()
        for n in {0, options.workers}
    }
    streams["Zephon"] = lambda: _zephon(samples(), 0)
    every = {name: partial(counted, name, stream) for name, stream in streams.items()}
    ours = {name: every.pop(name) for name in streams if "anyloader" in name}
    harness.compare("Packed text, in tokens", ours, every, options)


def planning(count: int) -> None:
    """The time and the memory, beyond the lengths themselves, that `len(loader)` takes."""

    def bound(sizes: np.ndarray) -> Any:
        data = al.from_arrays({"tokens": np.broadcast_to(np.int32(1), (len(sizes), 2))})
        return al.Loader(data, ROWS, True, order=al.PackedSequences(LENGTH, sizes=sizes))

    len(bound(lengths(100)))  # Loads the kernels.
    sizes = np.resize(lengths(1_000_003), count)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    steps = len(loader := bound(sizes))
    planned = time.perf_counter()
    loader._bind().sampler.plan(1, 0)
    edge, grown = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(
        f"{count:,} samples are planned in {planned - start:.1f} s and {grown / 1024:.0f} MB. Rows "
        f"are {sizes.sum() / (steps * ROWS * LENGTH):.2%} full. The first block of the next epoch "
        f"takes a worker {1000 * (edge - planned):.0f} ms."
    )


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("job", choices=("photos", "text", "planning"))
    parser.add_argument("folder", nargs="?", type=Path, help="for photos: a folder of JPEG files")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.job == "photos":
            with_photos(options.folder, Path(scratch), options)
        elif options.job == "text":
            packed_text(Path(scratch), options)
        else:
            planning(10_000_000)


if __name__ == "__main__":
    main()
