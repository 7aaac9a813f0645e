import anyloader as al
from tests.helpers import write_folder
from tests.recipe_files import write_albef, write_coco, write_shards
from tests.text_helpers import write_clip_bpe


def prepare(folder):
    for name in ("images", "shards"):
        (folder / name).mkdir()
    write_albef(folder / "images", [(n, "a dog") for n in range(4)], [["a", "b"], ["c"]])
    for split in ("train", "test"):
        (folder / "images" / f"{split}.json").rename(folder / f"coco_{split}.json")
    write_shards(folder / "shards", [10, 10], lambda number: "a dog")
    write_clip_bpe(folder / "tokenizer.json")
    write_folder(folder / "imagenet/val", ["n01440764", "n01443537"], 1)
    write_coco(folder / "coco", "train", [["a dog"]] * 4)
    al.train_sentencepiece(["a dog"], folder / "captions.model", 12)
