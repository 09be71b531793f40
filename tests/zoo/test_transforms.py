import numpy as np
import pytest
import torch
from torchvision.transforms import v2

from lrsearch.config.data import TRANSFORMS
from lrsearch.core.errors import StudyError
from lrsearch.zoo.images import steps
from tests.zoo.samples import build, everything, write_photos, write_scenes

IMAGES = torch.randint(256, (16, 3, 21, 30), generator=torch.Generator().manual_seed(0)).byte()
DRAWS = np.random.default_rng(0).random((16, steps.DRAWS))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (steps.Resize(10), v2.Resize(10)),
        (steps.Resize((40, 7)), v2.Resize((40, 7))),
        (steps.CenterCrop((8, 9)), v2.CenterCrop((8, 9))),
        (steps.CenterCrop((25, 10)), v2.CenterCrop((25, 10))),
        (steps.RandomFlip(-1, p=1), v2.RandomHorizontalFlip(p=1)),
        (steps.RandomFlip(-2, p=1), v2.RandomVerticalFlip(p=1)),
    ],
)
def test_the_fast_steps_give_what_torchvision_gives(ours, theirs):
    assert torch.equal(ours(steps.ImageBatch(IMAGES), DRAWS).images, theirs(IMAGES))


@pytest.mark.parametrize(
    "step", [steps.RandomCrop((20, 20), 2), steps.RandomResizedCrop((8, 8)), steps.RandomFlip(-1)]
)
def test_each_sample_has_its_own_luck_whatever_its_batch(step):
    copies = steps.ImageBatch(IMAGES[:1].expand(16, -1, -1, -1))
    together = step(copies, DRAWS).images
    alone = [step(one, DRAWS[n : n + 1]).images for n, one in enumerate(copies.singles())]
    assert torch.equal(together, torch.cat(alone))
    assert len(together.unique(dim=0)) > 1


def test_every_listed_name_is_one_of_torchvision():
    assert all(issubclass(getattr(v2, name), torch.nn.Module) for name in TRANSFORMS)


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ({}, (3, 20, 24)),
        ({"size": [8, 12]}, (3, 8, 12)),
        ({"transforms": [{"name": "RandomCrop", "size": 32}]}, (3, 32, 32)),
        ({"size": 10, "transforms": ["RandomResizedCrop", "Grayscale"]}, (1, 10, 10)),
        ({"transforms": [{"name": "RandomResize", "min_size": 9, "max_size": 30}]}, (3, 20, 24)),
        ({"transforms": [{"name": "Resize", "size": 9, "interpolation": "bicubic"}]}, (3, 9, 9)),
        ({"transforms": {"name": "RandomApply", "transforms": ["AutoAugment"]}}, (3, 20, 24)),
        ({"transforms": ["torchvision.transforms.v2.RandomInvert"]}, (3, 20, 24)),
    ],
)
def test_training_and_validation_end_in_one_shape(tmp_path, keys, shape):
    write_photos(tmp_path / "photos")
    task = build(tmp_path, data={"name": "image_folder", "path": "photos", **keys})
    assert {everything(each)[0].shape[1:] for each in (task.train_loader, task.valid_loader)} == {
        shape
    }


@pytest.mark.parametrize(
    "transform",
    [
        {"name": "RandomCrop", "padding": 4},
        "RandomVerticalFlip",
        {"name": "RandomResizedCrop", "scale": [0.5, 1]},
        {"name": "RandomRotation", "degrees": 45},
    ],
)
def test_masks_move_with_their_images(tmp_path, transform):
    write_scenes(tmp_path / "scenes")
    plain = {"normalize": {"mean": 0, "std": 1}, "transforms": [transform]}
    task = build(tmp_path, data={"name": "image_masks", "path": "scenes", **plain}, model="unet")
    images, masks = everything(task.train_loader)
    red, blank = images[:, 0] > images[:, 2], images.sum(1) == 0
    assert (masks == torch.where(blank, -100, red.long())).float().mean() > 0.98


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transforms": [{"name": "ColorJitter", "brightnes": 1}]}, "did you mean 'brightness'"),
        ({"transforms": ["RandomRotation"]}, r"transforms\[0\]: .*missing .* 'degrees'"),
        ({"transforms": [{"name": "RandomCrop", "size": "big"}]}, "size: should be a side"),
        ({"transforms": [{"name": "RandomHorizontalFlip", "p": 3}]}, "RandomHorizontalFlip: `p`"),
        ({"normalize": {"mean": [0, 0], "std": 1}}, "data.normalize: needs one number"),
        ({"transforms": ["Grayscale"], "valid_transforms": []}, "channels"),
    ],
)
def test_a_bad_transform_is_refused_before_training(tmp_path, keys, message):
    write_photos(tmp_path / "photos")
    with pytest.raises(StudyError, match=message):
        build(tmp_path, data={"name": "image_folder", "path": "photos", **keys})


OWN = """
import random, numpy, torch
GENERATOR = numpy.random.default_rng(0)
def invert(image): return 255 - image
def nothing_here(image): return image
def flip(image): return image.flip(-1) if GENERATOR.random() < 0.5 else image
def seldom(image): return image * 0 if random.random() < 1e-4 else image
def noise(image): return image + torch.randint(3, image.shape).byte()
def invert_and_flip(image): return flip(invert(image))
"""


def with_own(tmp_path, *transforms):
    write_photos(tmp_path / "photos", count=3, size=(6, 6))
    (tmp_path / "own.py").write_text(OWN)
    data = {"name": "image_folder", "path": "photos", "normalize": {"mean": 0, "std": 1}}
    return build(tmp_path, data=data | {"transforms": transforms}), build(tmp_path, data=data)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ("own.py:invert", lambda images: 1 - images),
        ({"name": "RandomInvert", "p": 1}, lambda images: 1 - images),
        ({"name": "RandomVerticalFlip", "p": 1}, lambda images: images.flip(-2)),
        ("own.py:nothing_here", lambda images: images),
    ],
)
def test_validation_gets_what_is_done_to_every_training_image(tmp_path, transform, expected):
    random_ones = ["own.py:flip", "own.py:seldom", "own.py:noise", "RandomHorizontalFlip"]
    task, plain = with_own(tmp_path, *random_ones, transform)
    assert len(task.about["images"]["transforms"]) == 1
    wanted = expected(everything(plain.valid_loader)[0])
    assert torch.allclose(everything(task.valid_loader)[0], wanted, atol=1e-6)


def test_a_transform_that_is_both_fixed_and_random_is_refused(tmp_path):
    with pytest.raises(StudyError, match=r"valid_transforms: is required.*invert_and_flip"):
        with_own(tmp_path, "own.py:invert_and_flip")
