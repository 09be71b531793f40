"""The Python files of an export: predict.py, the modules that it imports, and the user's own.

They are copies of the very files that `lrsearch predict` runs, so the two cannot differ.
"""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from lrsearch.core.errors import InputError
from lrsearch.zoo.images.transforms import is_users_own

_PACKAGE = "predict_support"
_SCRIPT = Path(__file__).with_name("script.py")
_LRSEARCH = _SCRIPT.parents[2]
_FOR_TABLES = ("numpy", "pandas", "pyarrow", "python-calamine", "charset-normalizer")
_FOR_IMAGES = ("pillow", "torchvision")


def write_script(folder: Path, has_images: bool) -> None:
    """Write predict.py, the package that it imports, and requirements.txt."""

    def is_wanted(file: Path) -> bool:
        is_needed = has_images or file.parent.name != "images"
        return file.is_relative_to(_LRSEARCH) and file.stem != "__init__" and is_needed

    for file in _with_its_imports([_SCRIPT], _LRSEARCH.parent, is_wanted):
        name = "predict.py" if file == _SCRIPT else _PACKAGE / file.relative_to(_LRSEARCH)
        text = re.sub(r"(?m)^( *from )lrsearch\.", rf"\1{_PACKAGE}.", file.read_text("utf-8"))
        _write(folder / name, text.encode())
    for package in list((folder / _PACKAGE).glob("**/")):
        (package / "__init__.py").touch()
    names = ["torch", *_FOR_TABLES, *(_FOR_IMAGES if has_images else ())]
    # A local version such as +cpu is not on the index that pip looks in.
    lines = [f"{name}=={metadata.version(name).partition('+')[0]}\n" for name in names]
    _write(folder / "requirements.txt", "".join(lines).encode())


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
        for file in _with_its_imports(list(_files_of(module.split("."), home)), home):
            if any(parts[:1] == ["lrsearch"] for parts in _imported(file, home)):
                raise InputError(
                    f"The transform {path} needs {file}, which imports lrsearch, so it would not "
                    "run without that. Move what uses lrsearch to another file."
                )
            _write(folder / "own_code" / file.relative_to(home), file.read_bytes())
        transform["name"] = f"{module}:{name}"


def _with_its_imports(
    files: list[Path], root: Path, is_wanted: Callable[[Path], bool] = Path.exists
) -> Iterator[Path]:
    """The files, and then those under `root` that they import, at any depth."""
    for file in files:  # the list grows as it is read
        yield file
        found = {each for parts in _imported(file, root) for each in _files_of(parts, root)}
        files += filter(is_wanted, found.difference(files))


def _imported(file: Path, root: Path) -> Iterator[list[str]]:
    """The parts of each name that a file imports, such as ["torch", "nn"]."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = file.relative_to(root).parts[: -node.level]  # none for an absolute import
            module = node.module.split(".") if node.module else []
            yield from ([*package, *module, alias.name] for alias in node.names)


def _files_of(parts: Sequence[str], root: Path) -> Iterator[Path]:
    """The files under `root` that importing a name would run."""
    for count in range(1, len(parts) + 1):
        path = root.joinpath(*parts[:count])
        yield from filter(Path.is_file, (Path(f"{path}.py"), path / "__init__.py"))


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
