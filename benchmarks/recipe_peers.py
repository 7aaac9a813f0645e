"""The ALBEF, NeMo CLIP and VirTex pipelines, written with the libraries that those systems use."""

import json
import os
import pickle
import random
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anyloader import transforms as T


@dataclass(frozen=True)
class Job:
    root: Path
    tokenizer: str
    batch_size: int
    workers: int


class Samples:
    def __init__(self, size: int, load: Callable[[int], Any]) -> None:
        self.size, self.load = size, load

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> Any:
        return self.load(index)


def _endless(job: Job, data: Any, collate: Any = None) -> Iterator[int]:
    from torch.utils.data import DataLoader, RandomSampler

    sampler = RandomSampler(data, True, 1 << 40) if isinstance(data, Samples) else None
    options = {"num_workers": job.workers, "collate_fn": collate, "sampler": sampler}
    return (len(batch[0]) for batch in DataLoader(data, job.batch_size, **options))


def _encoder(job: Job, library: str = "tokenizers") -> Callable[[str], list[int]]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if library == "transformers":
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(job.tokenizer).encode
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_file(hf_hub_download(job.tokenizer, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda text: tokenizer.encode(text).ids


def _padded(rows: Any) -> Any:
    from torch.nn.utils.rnn import pad_sequence

    return pad_sequence(list(rows), batch_first=True)


def _albef_text(job: Job, library: str = "tokenizers") -> Callable[[str], Any]:
    import torch

    encode, marks = _encoder(job, library), re.compile(r"[,.'!?\"()*#:;~]")

    def tokenize(text: str) -> Any:
        text = marks.sub("", text).replace("-", " ").replace("/", " ").rstrip(" ")
        return torch.tensor(encode(text)[:-1][:30])

    return tokenize


def albef(job: Job) -> Iterator[int]:
    import torch
    from PIL import Image
    from torchvision import transforms as V

    records, tokenize = json.loads((job.root / "train.json").read_text()), _albef_text(job)
    numbers = {name: n for n, name in enumerate(dict.fromkeys(r["image_id"] for r in records))}
    crop = V.RandomResizedCrop(384, (0.5, 1.0), interpolation=V.InterpolationMode.BICUBIC)
    augment = [crop, V.RandomHorizontalFlip(), V.RandAugment(2, 7)]
    transform = V.Compose([*augment, V.ToTensor(), V.Normalize(T.CLIP_MEAN, T.CLIP_STD)])

    def load(index: int) -> Any:
        record = records[index]
        image = transform(Image.open(record["image"]).convert("RGB"))
        return image, tokenize(record["caption"]), numbers[record["image_id"]]

    def collate(samples: list[Any]) -> Any:
        images, texts, ids = zip(*samples, strict=True)
        return torch.stack(images), (text := _padded(texts)), (text != 0).long(), torch.tensor(ids)

    return _endless(job, Samples(len(records), load), collate)


def albef_texts(job: Job, library: str) -> Iterator[int]:
    from torch.nn.functional import pad

    records, tokenize = json.loads((job.root / "test.json").read_text()), _albef_text(job, library)
    texts = [text for record in records for text in record["caption"]]

    def load(index: int) -> Any:
        ids = tokenize(texts[index])
        return pad(ids, (0, 30 - len(ids)))

    def collate(rows: list[Any]) -> Any:
        return (text := _padded(rows)), (text != 0).long()

    return _endless(job, Samples(len(texts), load), collate)


def nemo(job: Job) -> Iterator[int]:
    import torch
    import webdataset
    from torchvision import transforms as V

    encode = _encoder(job)
    crop = V.RandomResizedCrop(224, (0.9, 1.0), interpolation=V.InterpolationMode.BICUBIC)
    transform = V.Compose([crop, V.ToTensor(), V.Normalize(T.CLIP_MEAN, T.CLIP_STD)])

    def tokenize(text: str) -> Any:
        ids = encode(text)
        ids = ids[:-1][:76] + ids[-1:]
        return torch.tensor(ids + [0] * (77 - len(ids)))

    shards = sorted(map(str, job.root.glob("*.tar")))
    data = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000)
    return _endless(job, data.decode("pil").to_tuple("jpg", "txt").map_tuple(transform, tokenize))


def virtex(job: Job) -> Iterator[int]:
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A
    import cv2
    import lmdb
    import sentencepiece
    import torch

    cv2.setNumThreads(0)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(job.root / "captions.model"))
    path = str(job.root / "serialized_train.lmdb")
    records = lmdb.open(path, subdir=False, readonly=True, lock=False, readahead=False)
    crop = A.RandomResizedCrop((224, 224), (0.2, 1.0), (0.75, 1.333))
    jitter = A.ColorJitter(0.4, 0.4, 0.4, 0.1, p=0.8)
    transform = A.Compose([crop, jitter, A.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)])

    def load(index: int) -> Any:
        with records.begin() as transaction:
            image_id, image, captions = pickle.loads(transaction.get(b"%d" % index))
        image, caption = transform(image=image)["image"], random.choice(captions)
        if random.random() < 0.5:
            image = cv2.flip(image, 1)
            caption = "right".join(part.replace("right", "left") for part in caption.split("left"))
        caption = unicodedata.normalize("NFKD", caption.lower())
        ids = pieces.encode("".join(c for c in caption if not unicodedata.combining(c)))
        tokens = torch.tensor([1, *ids, 2][:30])
        return torch.from_numpy(image).permute(2, 0, 1), tokens, tokens.flip(0), image_id

    def collate(samples: list[Any]) -> Any:
        images, forward, backward, ids = zip(*samples, strict=True)
        numbers = torch.tensor([len(row) for row in forward]), torch.tensor(ids)
        return torch.stack(images), _padded(forward), _padded(backward), *numbers

    return _endless(job, Samples(records.stat()["entries"], load), collate)
