"""YAML 1.2 to plain data, with the line of every key and within fixed limits."""

import io
import json
import re
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.representer import SafeRepresenter

from lrsearch.config.text import open_text
from lrsearch.core.errors import Fault, Key, StudyError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""Counted with every alias expanded."""

_TAG = "tag:yaml.org,2002:"
_LAYOUT = re.compile(r"^[ \xa0-]+|[:,]\xa0+", re.MULTILINE)
"""Indents and separators, where text pasted from a web page has no-break spaces."""


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if len(raw := file.read(MAX_BYTES + 1)) <= MAX_BYTES:
                return open_text(io.BytesIO(raw)).read().removeprefix("\ufeff")
        problem = f"is over the limit of {MAX_BYTES // 1024} KiB"
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not text in a known encoding; save it as UTF-8"
    raise StudyError(Fault((), problem, str(path)))


def dump(data: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text := io.StringIO())
    return text.getvalue()


class _QuotingRepresenter(SafeRepresenter):
    """Only double quotes can hold the escape for a line break or an invisible character."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> Any:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"', anchor)


def dump_inline(data: Any) -> str:
    """`data` on one line, with nothing in it that a terminal or a clipboard would change."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style, yaml.width = _QuotingRepresenter, True, sys.maxsize
    yaml.allow_unicode = json.dumps(data, ensure_ascii=False).isprintable()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({"key": data}, text := io.StringIO())  # a bare scalar would get an end marker
    return text.getvalue().removeprefix("{key: ").removesuffix("}\n")


class Document:
    """Parsed YAML: `data`, and `lines` by key. Faults name `origin` and their line."""

    def __init__(self, text: str, origin: str) -> None:
        self._origin = origin
        self._yaml = YAML(typ="safe", pure=True)
        self._values = 0
        self.lines: dict[Key, int] = {}
        text = re.sub(r"(?m)^```\w*$", "", text)  # pasted with its Markdown fence
        root = self._compose(_LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text))
        self.data = None if root is None else self._convert(root, ())

    def _refuse(self, line: int, message: str, key: Key = ()) -> StudyError:
        return StudyError(Fault(key, message, f"{self._origin}:{line + 1}"))

    def _compose(self, text: str) -> Node | None:
        try:
            depth = 0
            for event in self._yaml.parse(text):  # check the depth first: compose() recurses
                name = type(event).__name__
                depth += name.endswith("StartEvent") - name.endswith("EndEvent")
                if depth > MAX_DEPTH:
                    raise self._refuse(event.start_mark.line, f"is nested over {MAX_DEPTH} deep")
            return self._yaml.compose(text)
        except MarkedYAMLError as error:
            line = error.problem_mark.line
            if re.match(r"[^#]*\t", "".join(text.splitlines()[line : line + 1])):
                raise self._refuse(line, "has a tab; YAML takes spaces only") from None
            opened = (
                error.context_mark and f" ({error.context}, line {error.context_mark.line + 1})"
            )
            raise self._refuse(line, f"is not valid YAML: {error.problem}{opened or ''}") from None
        except YAMLError as error:
            line = text.count("\n", 0, getattr(error, "position", 0))
            raise self._refuse(line, f"is not valid YAML: {str(error).splitlines()[0]}") from None

    def _convert(self, node: Node, key: Key) -> Any:
        line = node.start_mark.line
        self.lines.setdefault(key, line + 1)
        self._values += 1
        if self._values > MAX_VALUES or len(key) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise self._refuse(line, f"its aliases expand to over {limits}")
        match str(node.tag).removeprefix(_TAG):
            case "map" if isinstance(node, MappingNode):
                return self._mapping(node, key)
            case "seq" if isinstance(node, SequenceNode):
                return [self._convert(item, (*key, i)) for i, item in enumerate(node.value)]
            case "str" | "timestamp" | "value" if isinstance(node.value, str):
                return node.value
            case "int" | "float" | "bool" | "null":
                try:
                    return self._yaml.constructor.construct_object(node)
                except (ValueError, KeyError, IndexError, YAMLError):
                    raise self._refuse(
                        line, "is not a value of the type that its tag names", key
                    ) from None
        raise self._refuse(line, f"has the unknown tag {node.tag}", key)

    def _mapping(self, node: MappingNode, key: Key) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, line = name_node.value, name_node.start_mark.line
            if not isinstance(name, str):
                raise self._refuse(line, "a key must be plain text", key)
            if name == "<<":
                sources = self._convert(value_node, (*key, name))
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise self._refuse(line, "only mappings can be merged", key)
                    merged = source | merged
            elif name in own:
                first = self.lines[*key, name]
                raise self._refuse(line, f"is a duplicate of the key on line {first}", (*key, name))
            else:
                self.lines[*key, name] = line + 1
                own[name] = self._convert(value_node, (*key, name))
        return merged | own
