"""What scripts/test-installs runs in each new environment: the main job, and one extra's feature.

It is copied out of the checkout, and imports only what the extra under test has installed. The
first environment writes the main job's checksum to a file, and all later ones must match it.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

if sys.argv[1:2] == ["--list"]:
    declared = tomllib.loads(Path(sys.argv[2]).read_text())["project"]["optional-dependencies"]
    print("none", *(name for name in declared if name not in ("docs", "dev", "bench")))
    sys.exit()

import numpy as np
from PIL import Image

import anyloader as al
from anyloader import transforms as T

CHECKSUM = Path("checksum").resolve()
ORANGE = (200, 100, 0)


def write_photos():
    rng = np.random.default_rng(0)
    for number in range(12):
        (folder := Path(f"photos/class{number % 3}")).mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(rng.integers(0, 256, (8, 10, 3), np.uint8)).resize((100, 80))
        blobs.save(folder / f"{number}.jpg")


def photos():
    return al.image_folder("photos").map(
        T.RandomResizedCrop(32),
        T.RandomHorizontalFlip(),
        T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD),
        T.ChannelsFirst(),
    )


def main_job(loader_class, workers=1):
    with loader_class(photos(), batch_size=4, shuffle=True, workers=workers) as loader:
        check_batches(loader)


def check_batches(batches):
    digest = hashlib.sha256()
    for batch in batches:
        assert batch["image"].shape == (4, 3, 32, 32)
        digest.update(np.asarray(batch["image"]).tobytes())
        digest.update(np.asarray(batch["label"], np.int64).tobytes())
    if not CHECKSUM.exists():
        CHECKSUM.write_text(digest.hexdigest())
    assert digest.hexdigest() == CHECKSUM.read_text()


def is_orange(pixels):
    return np.abs(np.asarray(pixels, int) - ORANGE).max() < 8


def try_none():
    """The command line, and the files of the package that are not Python."""
    command = Path(sys.executable).with_name("anyloader")
    subprocess.run([command, "pack", "photos", "packed"], check=True, stdout=subprocess.DEVNULL)
    assert np.array_equal(
        al.webdataset("packed")[5]["image"], al.image_folder("photos")[5]["image"]
    )
    assert Path(al.__file__).with_name("py.typed").exists()


def try_tables():
    Path("pairs.csv").write_text("image,text\nphotos/class0/0.jpg,blobs\n")
    sample = al.table("pairs.csv")[0]
    assert (sample["image"].shape, sample["text"]) == ((80, 100, 3), "blobs")


def try_torch():
    from anyloader.adapters.torch import DataLoader

    main_job(DataLoader)


def try_jax():
    from anyloader.adapters.grain import DataLoader

    main_job(DataLoader)


FIT = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(3 * 32 * 32, 3)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.linear(batch[0].flatten(1)), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)

def make_trainer():
    quiet = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
    return lightning.Trainer(max_epochs=2, accelerator="cpu", enable_checkpointing=False, **quiet)
"""

STOCK_RUN = """
import sys

def run(with_callback):
    trainer, model = make_trainer(), Model()
    [ours] = [each for each in trainer.callbacks if type(each).__module__.startswith("anyloader")]
    if not with_callback:
        trainer.callbacks.remove(ours)
    data = torch.utils.data.TensorDataset(torch.rand(12, 3, 32, 32), torch.arange(12) % 3)
    trainer.fit(model, torch.utils.data.DataLoader(data, 4, shuffle=True))
    trainer.save_checkpoint("stock.ckpt")
    return open("stock.ckpt", "rb").read()

assert run(True) == run(False), "The callback changed the checkpoint of a run without anyloader."
assert not {"numba", "pyarrow", "simplejpeg"} & set(sys.modules)
"""


def try_lightning():
    """The entry point adds the callback, which changes nothing in a run with torch's own loader."""
    from anyloader.adapters.lightning import DataModule

    subprocess.run([sys.executable, "-Wignore", "-c", FIT + STOCK_RUN], check=True)
    exec(FIT, program := {})
    trainer = program["make_trainer"]()
    data = DataModule({"train": photos()}, batch_size=4, as_tuple=("image", "label"), num_workers=0)
    trainer.fit(program["Model"](), data)
    assert trainer.global_step == 6


def try_accelerate():
    from accelerate import Accelerator

    from anyloader.adapters.torch import DataLoader

    loader = Accelerator(cpu=True).prepare(DataLoader(photos(), 4, shuffle=True, num_workers=0))
    check_batches(loader)


def try_transformers():
    from transformers import ResNetConfig, ResNetForImageClassification, TrainingArguments

    from anyloader.adapters.transformers import Trainer

    model = ResNetForImageClassification(ResNetConfig(num_labels=3, hidden_sizes=[8], depths=[1]))
    arguments = TrainingArguments(
        "runs", per_device_train_batch_size=4, num_train_epochs=1, disable_tqdm=True, use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=photos().rename(image="pixel_values"))
    assert trainer.train().global_step == 3


def try_detection():
    square = {"bbox": [10, 10, 20, 20], "segmentation": [[10, 10, 30, 10, 30, 30, 10, 30]]}
    content = {
        "images": [{"id": 1, "file_name": "class0/0.jpg", "width": 100, "height": 80}],
        "annotations": [{"image_id": 1, "category_id": 7, **square}],
        "categories": [{"id": 7, "name": "square"}],
    }
    Path("instances.json").write_text(json.dumps(content))
    assert al.coco_detection("instances.json", "photos", masks=True)[0]["masks"].sum() == 400


def try_lmdb():
    import pickle

    import lmdb

    with lmdb.open("train.lmdb", subdir=False) as file, file.begin(write=True) as change:
        change.put(b"0", pickle.dumps((7, np.full((8, 8, 3), ORANGE, np.uint8), ["orange"])))
    sample = al.lmdb("train.lmdb")[0]
    assert is_orange(sample["image"]) and sample["captions"] == ["orange"]


def try_tfds():
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter("train.array_record", "group_size:1")
    writer.write(bytes.fromhex("0a0c0a0a0a017812051a030a0107"))  # A tf.Example with x = 7.
    writer.close()
    assert al.tfrecord("train.array_record")[0]["x"] == 7


def try_text():
    Path("bert").mkdir()
    Path("bert/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\ndog\n")
    assert list(al.tokenizer("bert/vocab.txt")("a dog")) == [2, 5, 6, 3]
    pieces = al.train_sentencepiece(["a dog runs", "the cat"], "pieces.model", 24)
    assert pieces.decode(pieces("the dog")) == "the dog"
    template = (
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    chat = T.Chat("bert/vocab.txt", 4, template=template)
    sample = chat({"messages": [{"role": "assistant", "content": "a dog"}]})
    assert sample["tokens"].tolist() == [5, 6, 0, 0]


def try_heic():
    import pillow_heif

    Path("phone").mkdir()
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), ORANGE)).save("phone/0.heic")
    assert is_orange(al.image_folder("phone")[0]["image"])


def try_video():
    import av

    Path("videos/orange").mkdir(parents=True)
    with av.open("videos/orange/0.mp4", "w") as file:
        stream = file.add_stream("libx264", 30, width=64, height=48)
        for _ in range(20):
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), ORANGE, np.uint8))
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    clip = al.video_list("videos").map(T.SampleClip(4, 2))[0]["video"]
    assert clip.shape == (4, 48, 64, 3) and is_orange(clip)


def try_remote():
    """Shards from a server on loopback. The libraries for S3 and Google Cloud are only imported."""
    import asyncio
    import socket
    import threading

    import gcsfs  # noqa: F401
    import s3fs  # noqa: F401
    from aiohttp import web

    packed = al.pack(al.image_folder("photos"), "served", num_workers=0)
    app = web.Application()
    app.router.add_static("/", "served")
    listener = socket.create_server(("127.0.0.1", 0))
    options = {"sock": listener, "loop": asyncio.new_event_loop(), "handle_signals": False}
    threading.Thread(target=lambda: web.run_app(app, print=None, **options), daemon=True).start()
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    remote = al.webdataset([f"{address}/{path.name}" for path in Path("served").glob("*.tar")])
    assert np.array_equal(remote[5]["image"], packed[5]["image"])


def try_ray():
    """The loader starts a cluster of its own. These settings keep Ray on loopback."""
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    main_job(al.Loader, al.RayWorkers(1, address="local"))


def try_all():
    for name, feature in FEATURES.items():
        if name not in ("all", "accelerate", "transformers"):
            feature()


FEATURES = {name[4:]: value for name, value in globals().copy().items() if name.startswith("try_")}


def main(extra):
    assert Path(al.__file__).is_relative_to(sys.prefix), "This is not the installed package."
    os.environ.update(ANYLOADER_CACHE=str(Path("cache").resolve()), HF_HUB_OFFLINE="1")
    write_photos()
    main_job(al.Loader)
    FEATURES[extra]()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(sys.argv[1])
