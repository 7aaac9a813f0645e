"""Contact sheets show what the model gets, and keep users' text as text."""

import base64
import io
from html.parser import HTMLParser

import numpy as np
from PIL import Image

import anyloader as al
from anyloader import recipes
from anyloader import transforms as T
from anyloader.adapters.torch import DataLoader
from tests.helpers import augmented, encode, picture
from tests.text_helpers import write_clip_bpe
from tests.video_helpers import numbers_in, write_ava, write_video

BOX_COLOUR = (255, 40, 160)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            png = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/png;base64,"))
            self.images.append(np.asarray(Image.open(io.BytesIO(png))))

    def handle_data(self, data):
        self.text += data


def page(*arguments, **options):
    return Page(al.preview(*arguments, **options)._repr_html_())


def test_the_pixels_are_those_of_the_batch_before_normalising(folder):
    photos = al.image_folder(folder)
    loader = DataLoader(augmented(photos, 128), 3, shuffle=True, seed=4, rank=1, world_size=2)
    loader.set_epoch(3)
    plain = photos.map(T.RandomResizedCrop(128), T.RandomHorizontalFlip())
    expected = al.Loader(plain, 6, shuffle=True, seed=4).batch_at(2, epoch=3)
    found = page(loader, 2)
    assert np.array_equal(found.images, expected["image"])
    for index, label in zip(expected["index"], expected["label"], strict=True):
        assert photos.locate(index) in found.text and f"({photos.classes[label]})" in found.text


def test_captions_and_file_names_stay_text(tmp_path):
    name, caption = '<img src=x onerror=a()>".jpg', "</div><script>a()</script> $x$ & 猫\udce9"
    (tmp_path / "<b>").mkdir()
    (tmp_path / "<b>" / name).write_bytes(encode(picture(20, 20)))
    data = al.image_folder(tmp_path).map(lambda s: {'"><i>': s["image"], "text": caption})
    sheet = al.preview(data)
    for file in ("sheet.html", "sheet.png"):
        sheet.save(tmp_path / file)
    found = Page((tmp_path / "sheet.html").read_text())
    assert found.tags == {"meta", "title", "div", "p", "b", "figure", "figcaption", "img", "span"}
    assert len(found.images) == 1 and name in found.text and caption[:-1] in found.text
    assert Image.open(tmp_path / "sheet.png").height > 120


def test_tokens_are_decoded_and_mixed_labels_named(folder, tmp_path):
    write_clip_bpe(tmp_path / "tokenizer.json")
    texts = al.from_arrays({"text": ["a dog"]}).map(T.Tokenize(tmp_path / "tokenizer.json", 9))
    assert "tokens: a</w>dog</w>" in page(texts).text and "mask" not in page(texts).text
    mixed = augmented(al.image_folder(folder)).map(T.CutMix(num_classes=3))
    shares = al.Loader(mixed, 8, shuffle=True).batch_at(0)["label"][0]
    text = page(mixed, batch_size=8, shuffle=True).text
    assert all(f"({mixed.classes[n]}) {shares[n]:.2g}" in text for n in np.flatnonzero(shares))


def test_unstackable_samples_filler_and_bad_rows_are_shown_for_what_they_are():
    images = [picture(130 + n, 140) for n in range(3)]
    data = al.wrap([(image, 1) for image in images], ("image", "label"))
    assert [each.shape for each in page(data).images] == [each.shape for each in images]
    failing = data.map(lambda s: s if len(s["image"]) != 131 else 1 / 0, T.CenterCrop(128))
    found = page(failing, batch_size=4, on_error="mask", last_batch="pad")
    assert len(found.images) == 2 and "could not be loaded" in found.text and "filler" in found.text


def test_clips_show_their_frames(tmp_path):
    write_video(tmp_path / "a.mp4", 20)
    (tmp_path / "list.csv").write_text("a.mp4 0")
    steps = T.SelectFrames([3, 9, 17]), T.Normalize(0.45, 0.225), T.ChannelsFirst()
    found = page(al.video_list(tmp_path / "list.csv", tmp_path).map(*steps))
    assert numbers_in(np.stack(found.images)) == [3, 9, 17]


def test_boxes_are_drawn_on_their_own_rows_in_both_layouts(tmp_path):
    boxes = [np.array([[10, 20, 60, 90]]), np.zeros((0, 4)), np.array([[5, 5, 30, 30]] * 2)]
    data = al.from_arrays({"image": np.zeros((3, 128, 128, 3), np.uint8), "boxes": boxes})
    for layout in (T.JoinBoxes(), T.PadBoxes(3)):
        drawn = [(image == BOX_COLOUR).all(-1) for image in page(data.map(layout)).images]
        corners = [[*np.argwhere(d).min(0), *np.argwhere(d).max(0)] for d in drawn if d.any()]
        assert corners == [[20, 10, 90, 60], [5, 5, 30, 30]] and not drawn[1].any()
    small = {"frames": 4, "alpha": 2, "jitter": (24, 32), "crop_size": 16}
    found = page(recipes.ava(**write_ava(tmp_path), **small).train, batch_size=2)
    assert len(found.images) == 12 and all((i == BOX_COLOUR).all(-1).any() for i in found.images)


def test_the_boxes_of_a_detection_target_are_drawn():
    rows = [(picture(130, 130), {"boxes": np.array([[5, 5, 30, 30]] * n)}) for n in (1, 2)]
    found = page(al.wrap(rows, ("image", "target")))
    assert [tuple(image[5, 5]) for image in found.images] == [BOX_COLOUR] * 2


def test_views_keep_their_relative_sizes(folder):
    views = T.Views({"large": [T.RandomResizedCrop(96)], "small": [T.RandomResizedCrop(32)]})
    assert [len(each) for each in page(al.image_folder(folder).map(views), rows=1).images] == [
        96,
        32,
    ]
