"""Finding the images of a data set, and noting each file that is skipped."""

import functools
import os
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lrsearch.core.errors import InputError, did_you_mean
from lrsearch.zoo.images.decode import SUFFIXES
from lrsearch.zoo.messages import listed, raise_all
from lrsearch.zoo.tables.joined import Sheets
from lrsearch.zoo.tables.sheet import Sheet

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}
_IMAGE_FOLDERS = ("images", "image", "imgs", "img")
_MASK_FOLDERS = ("masks", "mask", "labels", "annotations")
IMAGE_COLUMNS = ("image", "file", "filename", "path", "image_id", "id")


@dataclass
class Listing:
    """Parallel lists: each image with the split it came in, and its class or its mask."""

    images: list[Path] = field(default_factory=list)
    given: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    skipped: dict[str, list[Path]] = field(default_factory=dict)

    def skip(self, why: str, path: Path) -> None:
        self.skipped.setdefault(why, []).append(path)

    @property
    def notes(self) -> list[str]:
        return [
            f"Skipped {len(paths):,} {why}: {listed([Path(*each.parts[-2:]) for each in paths])}."
            for why, paths in self.skipped.items()
        ]

    def entries(self, folder: Path) -> list[Path]:
        """A folder's visible entries, in an order that is the same on every system."""
        try:
            names = sorted(os.listdir(folder), key=_nfc)  # noqa: PTH208
        except OSError as error:
            raise InputError(f"{folder}: cannot be read as a folder: {error.strerror}") from error
        visible = []
        for name in names:
            if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
                self.skip("hidden", folder / name)
            else:
                visible.append(folder / name)
        return visible

    def images_in(self, folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
        """The images at any depth. `above` holds the parent folders, to notice a loop of links."""
        if (real := folder.resolve()) in above:
            raise InputError(f"{folder}: is a link to a folder that holds it")
        found = []
        for path in self.entries(folder):
            if path.is_dir():
                found += self.images_in(path, above | {real})
            elif path.suffix.lower() in SUFFIXES:
                found.append(path)
            else:
                self.skip("that are not images", path)
        return found

    def split_folders(self, roots: Mapping[str, Path]) -> dict[str, Path]:
        """The folders train, valid and test inside the first root, if it has them."""
        inside = {split: _child(roots["train"], names) for split, names in _SPLIT_FOLDERS.items()}
        found = {split: folder for split, folder in inside.items() if folder}
        # A "train" folder of images beside other folders is a class, as in train, truck and car.
        others = [path for path in _folders(roots["train"]) if path not in found.values()]
        if "train" not in found or (len(found) == 1 and others and not _folders(found["train"])):
            return dict(roots)
        for path in self.entries(roots["train"]):
            if path not in found.values():
                self.skip("beside the folders of the splits", path)
        return found | {split: root for split, root in roots.items() if split != "train"}


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS may spell é as two characters


def _folders(root: Path) -> list[Path]:
    return [path for path in root.glob("[!._@]*") if path.is_dir()]


def _child(root: Path, names: Sequence[str]) -> Path | None:
    found = sorted(path for path in _folders(root) if path.name.lower() in names)
    if len(found) > 1:
        raise InputError(f"{root}: has both {found[0].name} and {found[1].name}; keep one")
    return found[0] if found else None


def list_classes(roots: Mapping[str, Path]) -> Listing:
    """A folder per class in each root."""
    listing = Listing()
    for split, root in listing.split_folders(roots).items():
        for folder in listing.entries(root):
            if not folder.is_dir():
                listing.skip("outside any class's folder", folder)
            elif images := listing.images_in(folder):
                listing.images += images
                listing.given += [split] * len(images)
                listing.labels += [_nfc(folder.name)] * len(images)
            else:
                listing.skip("folders with no image", folder)
        if split not in listing.given and (split != "test" or split in roots):
            raise InputError(f"{root}: should hold a folder of images for each class, but has none")
    return listing


def has_masks(root: Path) -> bool:
    """Whether a folder, or the folder of its training split, holds folders of images and masks."""
    inside = Listing().split_folders({"train": root})["train"]
    return bool(_child(inside, _IMAGE_FOLDERS) and _child(inside, _MASK_FOLDERS))


def list_masks(roots: Mapping[str, Path]) -> Listing:
    """Pair root/images with root/masks. Split folders may be above or below those two."""
    listing, problems = Listing(), []
    pairs: dict[str, tuple[Path, Path]] = {}
    for split, root in listing.split_folders(roots).items():
        images, masks = _child(root, _IMAGE_FOLDERS), _child(root, _MASK_FOLDERS)
        if not (images and masks):
            raise InputError(f"{root}: should hold the folders images and masks")
        below = listing.split_folders({"train": images}) if split == "train" else {split: images}
        pairs |= {
            name: (folder, masks / folder.relative_to(images)) for name, folder in below.items()
        }
    for split, (images, masks) in pairs.items():
        by_stem = {_stem(path, masks): path for path in listing.images_in(masks)}
        unused = dict.fromkeys(by_stem.values())
        for image in listing.images_in(images):
            stem = _stem(image, images)
            if mask := by_stem.get(stem) or by_stem.get(f"{stem}_mask"):
                listing.images.append(image)
                listing.masks.append(mask)
                listing.given.append(split)
                unused.pop(mask, None)
            else:
                problems.append(f"{image}: has no mask in {masks}")
        for mask in unused:
            listing.skip("masks with no image", mask)
    raise_all(problems)
    return listing


def _stem(path: Path, root: Path) -> str:
    return _nfc(path.relative_to(root).with_suffix("").as_posix()).casefold()


def image_column(sheet: Sheet) -> str:
    named = (k for k, cells in sheet.columns.items() if str(cells[0]).lower().endswith(SUFFIXES))
    if column := next(named, None) or next(filter(None, map(sheet.find, IMAGE_COLUMNS)), None):
        return column
    raise InputError(f"{sheet.path}: no column holds image files' names; set data.image")


def listed_images(sheets: Sheets, column: str, root: Path | None) -> list[Path]:
    """The files that a column names, perhaps in Windows' way or without their extension."""

    @functools.cache
    def neighbours(folder: Path) -> dict[str, Path]:
        images = sorted(path for path in folder.glob("*") if path.suffix.lower() in SUFFIXES)
        stems: dict[str, list[Path]] = {}
        for path in images:
            for name in (path.stem, path.name):
                stems.setdefault(_nfc(name).casefold(), []).append(path)
        return {name: paths[0] for name, paths in stems.items() if len(paths) == 1}

    cells = sheets.texts(column)
    sheets.require(column, sheets.gaps(column, [""]))
    found: list[Path] = []
    problems: list[str] = []
    for row, cell in enumerate(cells):
        folder = root or sheets.parts[sheets.given[row]].path.parent
        path = folder / cell.replace("\\", "/")
        if os.path.isfile(path):  # noqa: PTH113  (Path's raises on a name that is too long)
            found.append(path)
        elif near := neighbours(path.parent).get(path.name.casefold()):
            found.append(near)
        else:
            others = neighbours(path.parent).values()
            hint = did_you_mean(path.name, [o.name for o in others]) if len(problems) < 5 else ""
            hint = hint if others else "; data.root says where the names start"
            problems.append(f"{sheets.where(row)}: there is no image {path}{hint}")
    raise_all(problems)
    return found
