import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from lrsearch.core.errors import InputError
from lrsearch.zoo.images.decode import read_image
from tests.zoo.samples import build, everything, fit, photo, same, write_photos, write_scenes

FOLDER = {"name": "image_folder", "path": "photos"}
LIST = {"name": "image_list", "path": "list.csv"}
SCENES = {"data": {"name": "image_masks", "path": "scenes"}, "model": "unet"}


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos")


def test_classes_are_inferred_counted_and_learnt(tmp_path, photos):
    task = build(tmp_path, data=FOLDER | {"valid": 0.33}, model="cnn")
    assert task.class_to_index == {"blue": 0, "green": 1, "red": 2}
    assert task.about["class_counts"]["valid"] == {"blue": 2, "green": 2, "red": 2}
    outputs, targets = fit(task, 15)
    assert torch.equal(outputs.argmax(1), targets)


def test_folders_of_splits_are_kept(tmp_path):
    for name, count in (("Train", 4), ("val", 2), ("test", 1)):
        write_photos(tmp_path / "photos" / name, count)
    assert build(tmp_path, data=FOLDER).notes[0] == "Samples: 12 train, 6 valid, 3 test."
    with pytest.raises(InputError, match="comes with its own valid split"):
        build(tmp_path, data=FOLDER | {"valid": 0.5})


def test_a_class_may_be_called_train(tmp_path, photos):
    (photos / "red").rename(photos / "train")
    assert "train" in build(tmp_path, data=FOLDER).class_to_index


def test_files_of_a_group_stay_together(tmp_path, photos):
    task = build(tmp_path, data=FOLDER | {"group": r"^(\d)"})
    assert len({task.valid_loader.source.images[row].name for row in task.valid_loader.rows}) == 1


def test_clutter_changes_nothing_and_is_reported(tmp_path, photos):
    clean = build(tmp_path, data=FOLDER)
    for name in (".DS_Store", "red/._0.png", "red/Thumbs.db", "notes.txt", "__MACOSX/red/0.png"):
        (photos / name).parent.mkdir(exist_ok=True, parents=True)
        (photos / name).write_text("junk")
    (photos / "red/1.png").rename(photos / "red/1.PNG")
    cluttered = build(tmp_path, data=FOLDER)
    assert same(everything(cluttered.train_loader), everything(clean.train_loader))
    for name in (".DS_Store", "._0.png", "Thumbs.db", "notes.txt"):
        assert name in " ".join(cluttered.notes)


def test_the_digest_follows_the_content_and_not_the_place(tmp_path, photos):
    before = build(tmp_path, data=FOLDER).data_digest
    shutil.copytree(photos, tmp_path / "elsewhere/photos")
    assert build(tmp_path / "elsewhere", data=FOLDER).data_digest == before
    photo("red", seed=99).save(photos / "red/0.png")
    assert build(tmp_path, data=FOLDER).data_digest != before


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_every_mode_reads_as_the_same_rgb(tmp_path, mode):
    grey = np.arange(0, 240, dtype=np.uint8).reshape(12, 20)
    deep = mode == "I;16"
    image = Image.fromarray(grey.astype(np.uint16) * 257) if deep else Image.fromarray(grey)
    image.convert(mode).save(tmp_path / "a.tif")
    assert torch.equal(read_image(tmp_path / "a.tif"), torch.tensor(grey).expand(1, 3, -1, -1))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo("red").save(tmp_path / "upright.png")
    photo("red").rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    assert torch.equal(read_image(tmp_path / "turned.png"), read_image(tmp_path / "upright.png"))


@pytest.mark.parametrize("cache", ["1GB", False])
def test_all_broken_images_are_named_at_once(tmp_path, photos, cache):
    photo("red", (64, 64)).save(cut := photos / "red/cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-300])
    (photos / "blue/empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)empty.png: is not an image.*cut.jpg: .*truncated"):
        build(tmp_path, data=FOLDER | {"cache": cache})


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    photo("red").save(path := tmp_path / "bomb.png")
    raw = bytearray(path.read_bytes())
    raw[16:24] = struct.pack(">II", side, side)
    raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    path.write_bytes(raw)
    with pytest.raises(InputError, match="more than 175,000,000 pixels"):
        read_image(path)


def test_a_class_missing_from_training_is_named(tmp_path):
    write_photos(tmp_path / "photos/train", colours=["red", "blue"])
    write_photos(tmp_path / "photos/valid")
    with pytest.raises(InputError, match=r"0.png: class 'green' is in the valid split"):
        build(tmp_path, data=FOLDER)


def test_a_wrong_folder_is_named(tmp_path, photos):
    with pytest.raises(InputError, match=r"data.path: there is no .*did you mean 'photos'"):
        build(tmp_path, data=FOLDER | {"path": "fotos"})
    with pytest.raises(InputError, match="a folder of images for each class"):
        build(tmp_path, data=FOLDER | {"path": "photos/red"})


def write_list(tmp_path, spell=lambda colour, index: f"photos/{colour}/{index}.png"):
    rows = [
        f"{spell(colour, index)},{colour},{int(colour == 'red')},{index % 2},{index * 1.5}"
        for colour in ("blue", "green", "red")
        for index in range(6)
    ]
    (tmp_path / "list.csv").write_text("\n".join(["file,colour,warm,odd,mass", *rows]))


@pytest.mark.parametrize("form", ["photos/{}/{}.png", "photos\\{}\\{}.PNG", "photos/{}/{}"])
def test_a_list_gives_what_the_folder_gives(tmp_path, photos, form):
    write_list(tmp_path, form.format)
    listed, folder = build(tmp_path, data=LIST | {"target": "colour"}), build(tmp_path, data=FOLDER)
    assert same(everything(listed.train_loader), everything(folder.train_loader))


@pytest.mark.parametrize(
    ("target", "kind", "loss"),
    [(["warm", "odd"], "classification", "BCE"), (["mass", "odd"], "regression", "MSE")],
)
def test_vector_targets(tmp_path, photos, target, kind, loss):
    write_list(tmp_path)
    task = build(tmp_path, data=LIST | {"target": target})
    outputs, targets = fit(task, 1)
    assert (task.about["targets"]["kind"], type(task.loss).__name__[:3]) == (kind, loss)
    assert outputs.shape == targets.shape == (4, 2)


def test_a_listed_file_that_is_missing_is_named_with_its_row(tmp_path, photos):
    write_list(tmp_path)
    (photos / "blue/2.png").unlink()
    with pytest.raises(InputError, match=r"list.csv:4: there is no image .*2.png"):
        build(tmp_path, data=LIST | {"target": "colour"})


def test_palette_masks_with_an_ignore_index(tmp_path):
    write_scenes(tmp_path / "scenes", border=255)
    task = build(tmp_path, data=SCENES["data"] | {"batch_size": 2}, model="unet")
    outputs, masks = fit(task, 10)
    assert task.class_to_index == {"0": 0, "1": 1}
    assert (masks[:, 0] == task.about["ignore_index"]).all()
    assert (outputs.argmax(1) == masks)[:, 1:].float().mean() > 0.9


def test_black_and_white_masks_have_two_classes(tmp_path):
    write_scenes(tmp_path / "scenes", values=(0, 255))
    data = SCENES["data"] | {"classes": ["sky", "box"]}
    counts = build(tmp_path, data=data, model="unet").about["class_counts"]["valid"]
    assert counts == {"sky": 800, "box": 160}


@pytest.mark.parametrize(
    ("values", "keys", "classes"),
    [
        ((0, 128), {}, ["0", "128", "255"]),
        ((0, 128), {"ignore_index": 255}, ["0", "128"]),
        ((0, 1), {"classes": ["a", "b", "c"]}, ["a", "b", "c"]),
        ((0, 1), {"classes": ["a", "b"]}, ["a", "b"]),
    ],
)
def test_255_is_a_class_among_shades_or_where_it_has_a_name(tmp_path, values, keys, classes):
    write_scenes(tmp_path / "scenes", values=values, border=255)
    task = build(tmp_path, data=SCENES["data"] | keys, model="unet")
    assert list(task.class_to_index) == classes
    assert (everything(task.valid_loader)[1][:, 0] == (2 if len(classes) == 3 else -100)).all()


@pytest.mark.parametrize(("values", "border"), [((255, 1), 0), ((0, 15), 255)])
def test_a_doubtful_255_is_refused(tmp_path, values, border):
    write_scenes(tmp_path / "scenes", values=values, border=border)
    with pytest.raises(InputError, match=r"Set data\.ignore_index: 255, or give data\.classes"):
        build(tmp_path, **SCENES)


def test_colour_masks_have_a_class_for_each_colour(tmp_path):
    root = write_scenes(tmp_path / "scenes")
    shutil.copytree(root / "images", root / "masks", dirs_exist_ok=True)
    assert list(build(tmp_path, **SCENES).class_to_index) == ["#2828c8", "#c82828"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mask: mask.unlink(), r"3.png: has no mask"),
        (lambda mask: Image.new("L", (5, 5)).save(mask), r"3.png: is 5x5, but its image is 24x20"),
        (lambda mask: Image.new("L", (24, 20), 7).save(mask), r"3.png: has the value 7"),
        (lambda mask: Image.new("L", (24, 20)).save(mask, "JPEG"), "save masks as PNG"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, damage, message):
    damage(write_scenes(tmp_path / "scenes") / "masks/3.png")
    with pytest.raises(InputError, match=message):
        build(tmp_path, data=SCENES["data"] | {"classes": ["sky", "box"]}, model="unet")
