"""What one function says, reads and changes, found without running it."""

import ast
import dis
import inspect
import re
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from agentrl.recipe import BUNDLED

_WHERE_OR_HOW_FAST = re.compile(
    r"(^|_)(urls?|uri|host|port|endpoint|address|api_base|headers|password|apikey|run_id|debug"
    r"|timeout|concurrency|slots|workers|retries|verbose)(_s|_seconds)?$"
)
_PLANNED_CRASH = re.compile(r"(^|_)(crash|kill)_(at|after)(_|$)")
_CREDENTIAL = re.compile(r"(^|_)key$|(api|auth|access|client|hf)_(token|secret)$")
_CREDENTIAL_IF_LONG = re.compile(r"(^|_)(token|secret)$")
"""A short one is more likely a word that the policy should say or guess."""
_SHORTEST_CREDENTIAL = 16
_NO_CREDENTIAL = re.compile(r"answer|label|target|column|field|task|reward|score|start|stop|end|eos|bos|pad|special")
_URL_OR_KEY = re.compile(r"\w+://\S*|(sk-|hf_|Bearer )\S+")
_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_MUTATORS |= {"pop", "popleft", "popitem", "remove", "discard", "clear"}
_DIFFERS_EACH_TIME = {"time", "time_ns", "monotonic", "perf_counter", "now", "utcnow", "today", "strftime"}
_DIFFERS_EACH_TIME |= {"uuid1", "uuid4", "token_hex", "urandom", "getpid", "gethostname", "cpu_count"}
_DIFFERS_EACH_TIME |= {"mkstemp", "mkdtemp", "mktemp", "NamedTemporaryFile", "token_urlsafe", "getsockname"}
_INSTALLED = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])


def is_incidental(name: str, value: Any) -> bool:
    """Whether a value says where or how fast to work, and not what to do."""
    name = name.lower().replace("-", "_")
    if _CREDENTIAL.search(name) and not _NO_CREDENTIAL.search(name):
        return value is None or isinstance(value, str)
    if _CREDENTIAL_IF_LONG.search(name) and not _NO_CREDENTIAL.search(name):
        return value is None or (isinstance(value, str) and not 0 < len(value) < _SHORTEST_CREDENTIAL)
    if _PLANNED_CRASH.search(name):
        return True
    if isinstance(value, int | float) and value < 0:  # a penalty, as in {"timeout": -1}
        return False
    return bool(_WHERE_OR_HOW_FAST.search(name))


def without_secrets(text: str) -> str:
    return "" if _URL_OR_KEY.fullmatch(text) else text


def is_installed(file: str | Path) -> bool:
    path = Path(file)
    if path.parent == BUNDLED:  # a recipe is the user's, even one that came with agentrl
        return False
    return bool({"site-packages", "dist-packages"} & {*path.parts}) or any(map(path.is_relative_to, _INSTALLED))


def blocks_of(code: CodeType) -> list[CodeType]:
    """The code of a function, and of those defined within it."""
    return [code, *(block for inner in code.co_consts if isinstance(inner, CodeType) for block in blocks_of(inner))]


def parsed(definition: Any) -> ast.Module | None:
    """The syntax tree of its source, or None if it was typed at a prompt or compiled."""
    with suppress(OSError, TypeError, SyntaxError):
        return ast.parse(textwrap.dedent(inspect.getsource(definition)))
    return None


def unrepeatable(module: ast.Module) -> set[str]:
    """The slots that get a value such as the time, which no other process would get, or a value made from one."""
    found: set[str] = set()
    for node in ast.walk(module):
        for slot, value in _given(node).items():
            parts = list(_parts(value))
            called = {_slot(each.func).lstrip(".") for each in parts if isinstance(each, ast.Call)}
            used = {each.id for each in parts if isinstance(each, ast.Name)}
            # Within a function only text counts as made from one: a score may well depend on the time taken.
            is_derived = used & found and (node in module.body or isinstance(value, ast.JoinedStr))
            if called & _DIFFERS_EACH_TIME or is_derived or _asks_for_a_file(value):
                found.add(slot)
    return found


def _given(node: ast.AST) -> dict[str, ast.expr]:
    """The slots that an assignment, a keyword argument or default arguments fill, each with its expression."""
    match node:
        case ast.Assign(value=ast.Dict(keys, values)):
            return {f"[{k.value!s}]": v for k, v in zip(keys, values, strict=True) if isinstance(k, ast.Constant)}
        case ast.AnnAssign(ast.Name(name), value=ast.Call(keywords=[ast.keyword("default_factory", factory), *_])):
            return {f".{name}": ast.Call(factory, [], [])}
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
            return {_slot(target): value for target in _targets(node)}
        case ast.keyword(str(name), value):
            return dict.fromkeys([name, f".{name}", f"[{name}]"], value)
        case ast.arguments(args=parameters, defaults=defaults):
            return {each.arg: value for each, value in zip(reversed(parameters), reversed(defaults), strict=False)}
    return {}


def _parts(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression, without keyword arguments, which have slots of their own."""
    if not isinstance(node, ast.keyword):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _parts(child)


def _asks_for_a_file(value: ast.expr) -> bool:
    """Whether it is a flag such as `not marker.exists()`, which tells a first attempt from a later one."""
    match value:
        case ast.UnaryOp(ast.Not(), operand):
            return _asks_for_a_file(operand)
        case ast.Call(ast.Attribute(_, "exists" | "is_file" | "isfile")):
            return True
    return False


class FunctionReader:
    """Reads a function's source and bytecode.

    A *slot* holds a value. It is written `name` for a variable, `.name` for an attribute and `[name]` for a key.
    """

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._blocks = blocks_of(function.__code__)
        self._instructions = [each for block in self._blocks for each in dis.get_instructions(block)]
        # The lines of a lambda hold whatever stands beside it, such as `steps=`.
        self._tree = None if function.__code__.co_name == "<lambda>" else parsed(function.__code__)

    def text(self) -> str:
        """The code without comments, layout, decorators, default values, URLs and keys."""
        if self._tree:
            return ast.unparse(_CodeStripper().visit(ast.parse(ast.unparse(self._tree))))
        constants = [_constant(each) for block in self._blocks for each in block.co_consts]
        return repr([[(block.co_code, block.co_names) for block in self._blocks], constants])

    def variables(self) -> dict[str, Any]:
        """The values that it gets from outside: globals, the variables of its closure, and default arguments."""
        function = self._function
        loaded = [each.argval for each in self._instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        found = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
        found.pop("__name__", None)  # it depends on how the file is run
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        return found | closure_of(function) | {p.name: p.default for p in parameters if p.default is not p.empty}

    def words(self) -> set[str]:
        """The attributes that it reads, and its strings, which may name keys."""
        attributes = {each.argval for each in self._instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        return attributes | {each for block in self._blocks for each in block.co_consts if isinstance(each, str)}

    def changed_slots(self) -> Iterator[str]:
        """What it changes that outlasts a call, such as a counter or a cache."""
        if not self._tree or self._function.__name__ in ("__init__", "__post_init__"):
            return
        lasting = {*self.variables(), "self", "cls"}
        for node in ast.walk(self._tree):
            for target in _targets(node):
                root = next((each.id for each in ast.walk(target) if isinstance(each, ast.Name)), None)
                # A setter stores what its caller chose.
                is_setter = isinstance(node, ast.Assign) and ast.unparse(node.value) == _slot(target).lstrip("._")
                if root in lasting and not is_setter:
                    yield _slot(target)

    def imported_code(self) -> list[str]:
        """The code of the user's modules that it imports when it is called. Importing them here could be costly."""
        files = []
        for node in ast.walk(self._tree) if self._tree else ():
            if isinstance(node, ast.Import):
                files += [_module_file(alias.name, sys.path) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = Path(self._function.__code__.co_filename, *[".."] * node.level).resolve()
                names = [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
                files += [_module_file(name, [str(package)] if node.level else sys.path) for name in names]
        texts = []
        for file in filter(None, files):
            with suppress(OSError, SyntaxError):
                texts.append(ast.unparse(_CodeStripper(keep_defaults=True).visit(ast.parse(file.read_bytes()))))
        return texts


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found


class _CodeStripper(ast.NodeTransformer):
    """Strips code of secrets, and of the defaults and decorators whose resulting objects are hashed instead."""

    def __init__(self, keep_defaults: bool = False) -> None:
        self._is_outermost = not keep_defaults

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() if self._is_outermost:
                self._is_outermost = False
                node.decorator_list = []
                node.args.defaults = []
                node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
            case ast.Constant(str(text)):
                return ast.Constant(without_secrets(text))
            case ast.keyword(str(name), ast.Constant(value)) if is_incidental(name, value):
                return None
        return self.generic_visit(node)


def _constant(value: Any) -> Any:
    match value:
        case CodeType():
            return None
        case frozenset():
            return sorted(map(repr, value))  # a set's order differs from one process to the next
        case str():
            return without_secrets(value)
    return value


def _targets(node: ast.AST) -> list[ast.expr]:
    """What a statement or a call changes."""
    match node:
        case ast.Assign(targets) | ast.Delete(targets):
            return [each for target in targets for each in (target.elts if isinstance(target, ast.Tuple) else [target])]
        case ast.AugAssign(target) | ast.AnnAssign(target):
            return [target]
        case ast.Call(ast.Attribute(target, method)) if method in _MUTATORS:
            return [target]
    return []


def _slot(target: ast.expr) -> str:
    match target:
        case ast.Attribute(_, name):
            return f".{name}"
        case ast.Subscript(_, ast.Constant(str(key))):
            return f"[{key}]"
        case ast.Subscript(container):
            return _slot(container)
    return ast.unparse(target)


def _module_file(name: str, folders: list[str]) -> Path | None:
    for folder in folders:
        path = Path(folder, *name.split(".")).absolute()
        for file in (path / "__init__.py", Path(f"{path}.py")):
            if file.is_file():
                return None if is_installed(file) else file
    return None
