"""The Python files of an export: predict.py, the modules that it imports, and the user's own.

They are copies of the very files that `lrsearch predict` runs, so the two cannot differ.
"""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from lrsearch.core.errors import InputError
from lrsearch.zoo.images.transforms import is_users_own

_PACKAGE = "predict_support"
_SCRIPT = Path(__file__).with_name("script.py")
_ROOT = _SCRIPT.parents[2]
_IMPORT = re.compile(r"^( *from )lrsearch\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_FOR_TABLES = ("numpy", "pandas", "pyarrow", "python-calamine", "charset-normalizer")
_FOR_IMAGES = ("pillow", "torchvision")


def write_script(folder: Path, has_images: bool) -> None:
    """Write predict.py, the package that it imports, and requirements.txt."""
    targets, waiting = {_SCRIPT: folder / "predict.py"}, [_SCRIPT]
    while waiting:
        text = (source := waiting.pop()).read_text("utf-8")
        for found in set(_imported(text)) - targets.keys():
            if has_images or found.parent.name != "images":
                targets[found] = folder / _PACKAGE / found.relative_to(_ROOT)
                waiting.append(found)
        targets[source].parent.mkdir(parents=True, exist_ok=True)
        targets[source].write_bytes(_IMPORT.sub(rf"\1{_PACKAGE}.\2 import \3", text).encode())
    for package in list((folder / _PACKAGE).glob("**/")):
        (package / "__init__.py").touch()
    names = ["torch", *_FOR_TABLES, *(_FOR_IMAGES if has_images else ())]
    # A local version such as +cpu is not on the index that pip looks in.
    lines = [f"{name}=={metadata.version(name).partition('+')[0]}\n" for name in names]
    (folder / "requirements.txt").write_text("".join(lines), "utf-8")


def _imported(text: str) -> Iterator[Path]:
    """The files of lrsearch's modules that some source code imports."""
    for _, module, names in _IMPORT.findall(text):
        path = _ROOT.joinpath(*module.split("."))
        options = [path, *(path / name for name in re.findall(r"\w+", names))]
        yield from filter(Path.is_file, (each.with_suffix(".py") for each in options))


def copy_own_transforms(transforms: Sequence[Any], base: Path, folder: Path) -> None:
    """Copy the files of the user's transforms, and rename each transform to "module:name"."""
    for transform in transforms:
        if not is_users_own(transform):
            copy_own_transforms(transform.get("transforms", ()), base, folder)
            continue
        path = transform["name"]
        module, _, name = path.rpartition(":" if ":" in path else ".")
        home = base
        if module.endswith(".py"):
            file = base / Path(module).expanduser()
            home, module = file.parent, file.stem
        finder = ModuleFinder([str(home)])
        with suppress(ImportError):  # it is in an installed package
            finder.import_hook(module)
        if "lrsearch" in (each.partition(".")[0] for each in [*finder.badmodules, *finder.modules]):
            raise InputError(
                f"The transform {path} is in code that imports lrsearch, so it would not run "
                "without it. Define it in a file of its own, and name that in the study."
            )
        for found in filter(None, (vars(each)["__file__"] for each in finder.modules.values())):
            target = folder / "own_code" / Path(found).relative_to(home)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(found, target)
        transform["name"] = f"{module}:{name}"
