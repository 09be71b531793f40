"""Reading the user's hooks, to tell before training what they would do in some later epoch."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from lrsearch.adapters.whose_code import global_names, is_users, outside_variables

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "transformers")
_ONLY_READ = re.compile(
    r"_*(log|print|save|write|add_(?!param_group|module)|get|is|has|named_|to_|num|plot|on_).*"
    r"|parameters|buffers|modules|children|state_dict|items|keys|values|optimizers|lr_schedulers"
    r"|detach|cpu|data_ptr|view|reshape|flatten|numpy|forward|all_gather|barrier|broadcast"
    r"|zip|enumerate|list|tuple|dict|iter|next|sorted|reversed|filter|append|extend|setup|teardown"
    r"|.*_dataloader|generate|sample|predict|evaluate|encode|decode|to"
)
"""Calls that change nothing, but whose result may be a part of what they were given."""
_GIVES_A_COPY = re.compile(
    r"item|tolist|clone|copy|deepcopy|norm|grad_norm|vector_norm|mean|std|var|sum|min|max|abs|any"
    r"|all|arg.*|size|dim|numel|len|float|int|bool|str|repr|type|round|format|join|stack|cat|pow"
    r"|compute|info|debug|warn.*|error|dumps?|startswith|endswith|Path|open|make_grid|time"
)
_NOT_TRAINING = re.compile(
    r".*metrics|loggers?|.*_dir|current_epoch|global_.*|max_.*|num_.*|is_.*|shape|device|dtype"
    r"|sanity_checking|.*_callbacks?|__class__|.*_idx|stage|checkpoint|exception|state_dict"
    r"|logs|log_history|epoch|best_.*|tokenizer|processing_class|should_(log|save|evaluate)"
)
"""Attributes and arguments through which training cannot be changed."""
_REQUESTS = ("should_log", "should_save", "should_evaluate")
"""The flags by which a callback asks a Hugging Face Trainer to do what changes no weight."""


def change_by(callback: Any, takes_part: Callable[[Any], bool]) -> str | None:
    """The first thing in a callback's own code that is not known to leave training alone.

    `takes_part` tells whether an object that the callback holds or names is part of training.
    """
    methods = {n: f for n, f in own_methods(callback).items() if not n.startswith("__")}
    trees = {name: syntax_of(function) for name, function in methods.items()}
    held = {f"self.{name}": value for name, value in vars(callback).items()}
    held |= outside_variables(type(callback))
    names = {name for name, value in held.items() if takes_part(value)}
    known = [tree for tree in trees.values() if tree]
    aliases = Aliases(known, names.union(*map(parameters_of, known)))
    for name, tree in trees.items():
        if tree is None:
            if not may_only_read(methods[name]):
                return f"the source of its {name} cannot be read"
        elif found := [*aliases.writes(tree), *aliases.unknown_calls(tree, methods)]:
            return f"its {name} has {quoted(found[0])}"
    return None


def quoted(node: ast.AST) -> str:
    is_target = isinstance(node, ast.Attribute | ast.Subscript)
    return f"`{textwrap.shorten(ast.unparse(node), 80)}{' = ...' * is_target}`"


def own_methods(value: Any) -> dict[str, FunctionType]:
    """An object's methods by name, but for those that it has from a framework."""
    members = {n: v for kind in reversed(type(value).__mro__) for n, v in vars(kind).items()}
    found = {}
    for name, member in (members | vars(value)).items():
        member = getattr(member, "fget", None) or member
        if isinstance(member, FunctionType | staticmethod | classmethod):
            function = inspect.unwrap(member)  # type: ignore[arg-type]
            package = str(function.__module__).partition(".")[0]
            if isinstance(function, FunctionType) and package not in _FRAMEWORKS:
                found[name] = function
    return found


def reached_from(value: Any, hooks: Iterable[str]) -> Iterator[tuple[str, ast.AST]]:
    """The code of these hooks, and of the methods and the user's functions that they name."""
    methods = own_methods(value)
    functions = [methods[hook] for hook in hooks if hook in methods]
    for function in functions:
        if not (tree := syntax_of(function)):
            continue
        yield function.__name__, tree
        named = [methods.get(n.attr) for n in ast.walk(tree) if _is_on_self(n)]  # type: ignore[attr-defined]
        named += [function.__globals__[name] for name in global_names(function)]
        for other in named:
            if isinstance(other, FunctionType) and other not in functions:
                functions += [other] * (other in methods.values() or is_users(other))


def _is_on_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"


def syntax_of(function: FunctionType) -> ast.AST | None:
    """None where there is no source, as for a function that was typed at a prompt."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None
    if function.__name__ != "<lambda>":
        return tree
    lambdas = [node for node in ast.walk(tree) if isinstance(node, ast.Lambda)]
    return ast.Module([ast.Expr(each) for each in lambdas], [])  # any of those on its lines


def assigned(tree: ast.AST) -> Iterator[ast.Attribute | ast.Subscript]:
    """The attributes and items that the code sets or deletes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            yield node


def called(tree: ast.AST) -> Iterator[tuple[str, ast.Call]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            yield getattr(node.func, "attr", getattr(node.func, "id", "")), node


def may_only_read(function: FunctionType) -> bool:
    """For a function without source: whether all the names in it are known to be harmless."""
    known = (_ONLY_READ, _GIVES_A_COPY, _NOT_TRAINING)
    return all(any(each.fullmatch(n) for each in known) for n in function.__code__.co_names)


class Aliases:
    """Follows some objects through a function's variables. `names` are like "x" or "self.x"."""

    def __init__(self, trees: list[ast.AST], names: Iterable[str]) -> None:
        self._names, count = set(names), -1
        while count != (count := len(self._names)):
            for node in (node for tree in trees for node in ast.walk(tree)):
                for target, value in _bindings(node):
                    if self.reaches(value):
                        self._names |= _variables(target)

    def reaches(self, node: ast.AST | None) -> bool:
        """Whether an expression's value may be one of the objects, or a part of one."""
        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self._names:
                return True
            case ast.Attribute(value, name):
                return not _NOT_TRAINING.fullmatch(name) and self.reaches(value)
            case ast.Subscript(value) | ast.Starred(value) | ast.keyword(_, value):
                return self.reaches(value)
            case ast.Call(function, arguments):
                name = getattr(function, "attr", getattr(function, "id", ""))
                parts = [getattr(function, "value", None), *arguments]
                return not _GIVES_A_COPY.fullmatch(name) and any(map(self.reaches, parts))
            case ast.List(parts) | ast.Tuple(parts) | ast.BoolOp(_, parts):
                return any(map(self.reaches, parts))
            case ast.IfExp(_, one, other):
                return self.reaches(one) or self.reaches(other)
            case ast.ListComp(item) | ast.GeneratorExp(item) | ast.DictComp(_, item):
                return self.reaches(item)
        return False

    def writes(self, tree: ast.AST) -> Iterator[ast.AST]:
        """The code that assigns to a part of the objects, or changes their tensors in place."""
        for target in assigned(tree):
            if self.reaches(target.value) and getattr(target, "attr", "") not in _REQUESTS:
                yield target
        for node in ast.walk(tree):
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                yield from [node] * self.reaches(node.target)
        for name, call in called(tree):
            is_setter = re.fullmatch(r"_*[a-z].*[^_]_|set.*|load_state_dict|copy_to", name)
            if is_setter and name != "set_epoch" and self._is_involved(call):
                yield call

    def unknown_calls(self, tree: ast.AST, methods: Iterable[str]) -> Iterator[ast.AST]:
        """The calls that are given the objects, and are not known to leave them alone."""
        calls = list(called(tree))
        switches = [ast.unparse(call.func) for name, call in calls if name in ("eval", "train")]
        for name, call in calls:
            owner = ast.unparse(getattr(call.func, "value", call.func))
            is_harmless = (
                _ONLY_READ.fullmatch(name)
                or _GIVES_A_COPY.fullmatch(name)
                or (owner == "self" and name in methods)  # they are read too
                or (isinstance(call.func, ast.Name) and self.reaches(call.func))  # a forward pass
                or owner.partition(".")[0] in ("torch", "F", "np", "plt", "wandb")
                or (
                    name in ("eval", "train") and {f"{owner}.eval", f"{owner}.train"} <= {*switches}
                )
            )
            is_emptied = name in ("append", "extend") and self.reaches(call.func)
            if is_emptied or (not is_harmless and self._is_involved(call)):
                yield call

    def _is_involved(self, call: ast.Call) -> bool:
        parts = [getattr(call.func, "value", None), *call.args, *call.keywords]
        return any(map(self.reaches, parts))


def parameters_of(tree: ast.AST) -> set[str]:
    """Those through which a hook could change training."""
    names = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    return {name for name in names if name != "self" and not _NOT_TRAINING.fullmatch(name)}


def _bindings(node: ast.AST) -> list[tuple[ast.AST, ast.AST | None]]:
    match node:
        case ast.Assign(targets, value):
            return [(target, value) for target in targets]
        case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
            return [(target, value)]
        case ast.For(target, source) | ast.comprehension(target, source):
            return [(target, source)]
    return []


def _variables(target: ast.AST) -> set[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return {name for part in target.elts for name in _variables(part)}
    return {ast.unparse(target)} if isinstance(target, ast.Name | ast.Attribute) else set()
