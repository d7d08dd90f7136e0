"""What a Python file means, apart from its comments, docstrings and layout."""

import ast
from collections.abc import Collection, Iterator, Sequence

from sweeps.core import digest

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FINDS_BY_NAME = {"globals", "locals", "vars", "eval", "exec", "modules", "__subclasses__"}
"""Code that mentions one of these may use a definition without naming it."""
_READS_DOCSTRINGS = {"__doc__", "getdoc"}


def digest_of(statements: Sequence[ast.stmt]) -> str:
    """A digest that is the same under every version of Python, which that of `ast.dump` is not."""
    keeps_docstrings = bool(names_in(statements) & _READS_DOCSTRINGS)

    def plain(node: object) -> object:
        if isinstance(node, list):
            return [plain(member) for member in node if keeps_docstrings or not _is_docstring(member)]
        if isinstance(node, ast.Constant):
            return ascii(node.value)
        if isinstance(node, ast.AST):
            return [type(node).__name__, {name: plain(value) for name, value in ast.iter_fields(node) if value}]
        return node

    return digest(plain(list(statements)))


def names_in(statements: Sequence[ast.stmt]) -> set[str]:
    """The variables and attributes that the code mentions, and its strings that could name one."""
    names = set()
    for node in _nodes(statements):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
                names.add(name)
    return names


def needed_by(name: str, module: Sequence[ast.stmt], settings: Collection[str], *, is_script: bool) -> list[ast.stmt]:
    """A module's statements without the definitions that `name` cannot reach, such as another plug-in's.

    Any other statement may have an effect, and is kept. In a script, such statements start the sweep, and are not.
    `settings` names the module's settings classes. Any other subclass may register itself with its base.
    """
    if names_in(module) & _FINDS_BY_NAME:
        return list(module)
    defined = {statement: _defined_by(statement, settings, is_script=is_script) for statement in module}
    kept = {statement for statement, names in defined.items() if not names and not is_script}
    while True:
        wanted = {name} | names_in(list(kept))
        more = {statement for statement, names in defined.items() if names & wanted} - kept
        if not more:
            return [statement for statement in module if statement in kept]
        kept |= more


def without_main_block(module: ast.Module) -> list[ast.stmt]:
    """The statements that run on import."""
    return [s for s in module.body if not (isinstance(s, ast.If) and ast.unparse(s.test) == "__name__ == '__main__'")]


def imports_in(statements: Sequence[ast.stmt]) -> Iterator[str]:
    """The names of all that may be imported, within functions too. A relative name begins with dots."""
    for node in _nodes(statements):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                prefix = "." * level + (f"{module}." if module else "")
                yield from (prefix + alias.name for alias in aliases)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name


def _defined_by(statement: ast.stmt, settings: Collection[str], *, is_script: bool) -> set[str]:
    """The names that a statement binds, if that is all that it does."""
    if isinstance(statement, _DEFINITIONS):
        decorators = {ast.unparse(decorator).partition("(")[0] for decorator in statement.decorator_list}
        is_subclass = isinstance(statement, ast.ClassDef) and (statement.bases or statement.keywords)
        is_inert = decorators <= {"dataclass", "cache", "lru_cache"} and (not is_subclass or statement.name in settings)
        return {statement.name} if is_script or is_inert else set()
    if is_script and isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    nodes = list(ast.walk(statement))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    changes_object = any(
        isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store) for node in nodes
    )
    has_effect = changes_object or any(isinstance(node, ast.Call) for node in nodes)
    return assigned if is_script or (isinstance(statement, ast.Assign | ast.AnnAssign) and not has_effect) else set()


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _nodes(statements: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))
