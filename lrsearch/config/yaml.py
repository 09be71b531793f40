"""YAML 1.2 to plain data, with the line of every key and within fixed limits."""

import io
import json
import re
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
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
        self._origin, self._values = origin, 0
        self.lines: dict[Key, int] = {}
        text = re.sub(r"(?m)^```\w*$", "", text)  # pasted with its Markdown fence
        text = _LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text)
        self._yaml = yaml = YAML(typ="safe", pure=True)
        try:
            depth = 0
            for event in yaml.parse(text):  # first, since composing recurses
                depth += isinstance(event, CollectionStartEvent)
                depth -= isinstance(event, CollectionEndEvent)
                if depth > MAX_DEPTH:
                    raise self._refuse(event.start_mark.line, f"is nested over {MAX_DEPTH} deep")
            if root := yaml.compose(text):
                self._check(root, ())
            self.data = yaml.constructor.construct_document(root) if root else None
        except MarkedYAMLError as error:
            line, opened = error.problem_mark.line, error.context_mark
            if re.match(r"[^#]*\t", "".join(text.splitlines()[line : line + 1])):
                raise self._refuse(line, "has a tab; YAML takes spaces only") from None
            context = f" ({error.context}, line {opened.line + 1})" if opened else ""
            raise self._refuse(line, f"is not valid YAML: {error.problem}{context}") from None
        except YAMLError as error:
            line = text.count("\n", 0, getattr(error, "position", 0))
            raise self._refuse(line, f"is not valid YAML: {str(error).splitlines()[0]}") from None

    def _refuse(self, line: int, message: str, key: Key = ()) -> StudyError:
        return StudyError(Fault(key, message, f"{self._origin}:{line + 1}"))

    def _check(self, node: Node, key: Key) -> None:
        """Note the line of each key, and leave the library only plain data to construct."""
        line, tag = node.start_mark.line, str(node.tag).removeprefix(_TAG)
        self.lines.setdefault(key, line + 1)
        self._values += 1
        if self._values > MAX_VALUES or len(key) > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
            raise self._refuse(line, f"has over {limits} once its aliases expand")
        if isinstance(node, SequenceNode) and tag == "seq":
            for place, item in enumerate(node.value):
                self._check(item, (*key, place))
        elif isinstance(node, MappingNode) and tag == "map":
            for name, value in node.value:
                if not isinstance(name, ScalarNode):
                    raise self._refuse(name.start_mark.line, "a key must be plain text", key)
                if first := self.lines.get(inner := (*key, name.value)):
                    message = f"is a duplicate of the key on line {first}"
                    raise self._refuse(name.start_mark.line, message, inner)
                self.lines[inner] = name.start_mark.line + 1
                name.tag = _TAG + ("merge" if name.value == "<<" else "str")
                self._check(value, inner)
        elif isinstance(node, ScalarNode) and tag in ("str", "timestamp", "value"):
            node.tag = _TAG + "str"
        elif tag in ("int", "float", "bool", "null"):
            try:
                self._yaml.constructor.construct_object(node)
            except (ValueError, LookupError, YAMLError):
                raise self._refuse(line, f"is no {tag}, as its tag says", key) from None
        else:
            raise self._refuse(line, f"has the unknown tag {node.tag}", key)
