"""Find the user's Python modules that a config depends on, without importing them."""

import ast
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from typing import Any

from qlib_film.errors import InputError

# These are not the user's code, or have no importable file.
_IGNORED_PACKAGES = frozenset({"qlib", "qlib_film", "numpy", "pandas", "scipy", "sklearn", "torch", "__main__"})
_DOTTED_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")


@dataclass(frozen=True)
class SourceModule:
    name: str
    path: Path
    text: str

    @classmethod
    def read(cls, name: str, path: Path) -> "SourceModule":
        return cls(name, path.resolve(), decode_source(path.read_bytes()))

    @property
    def relative_path(self) -> Path:
        """The file's path below a `sys.path` entry."""
        *packages, last = self.name.split(".")
        return Path(*packages, last, "__init__.py") if self.path.stem == "__init__" else Path(*packages, f"{last}.py")

    @property
    def import_root(self) -> Path:
        return self.path.parents[len(self.relative_path.parts) - 1]

    def parse(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.path)
        except SyntaxError as error:
            raise InputError(f"{self.path} is not valid Python: {error}") from None

    def normalise_code(self) -> str:
        """Return the code without comments and formatting, which do not affect its behaviour."""
        return ast.unparse(self.parse())

    def list_imports(self) -> Iterator[str]:
        """Yield every name in an import statement that may be a module."""
        package = self.name if self.path.stem == "__init__" else self.name.rpartition(".")[0]
        for node in ast.walk(self.parse()):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(package):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def locate_modules(dotted_name: str) -> Iterator[tuple[str, Path]]:
    """Yield the name and file of each prefix of `dotted_name` that is a Python source module."""
    name, *parts = dotted_name.split(".")
    if name in _IGNORED_PACKAGES or name in sys.stdlib_module_names:
        return
    spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else find_spec(name)
    while spec:
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield name, Path(spec.origin)
        if not parts or not spec.submodule_search_locations:
            return
        name = f"{name}.{parts[0]}"
        spec = PathFinder.find_spec(parts.pop(0), list(spec.submodule_search_locations))


def _list_references(config: Any) -> Iterator[tuple[str, Path]]:
    """Yield the modules that `config` names by `module_path`, by a dotted path, or through a class or an instance."""
    if isinstance(config, dict):
        module_path = config.get("module_path")
        if isinstance(module_path, str) and module_path.endswith(".py"):
            # The name under which Qlib registers a module that it loads from a file.
            name = re.sub(r"^[0-9]+", "", re.sub(r"[^0-9a-zA-Z_]", "", module_path[:-3].replace("/", "_")))
            yield from [(name, Path(module_path))] * Path(module_path).is_file()
        elif isinstance(module_path, str):
            yield from locate_modules(module_path)
        yield from _list_references([value for key, value in config.items() if key != "module_path"])
    elif isinstance(config, list | tuple):
        for item in config:
            yield from _list_references(item)
    elif isinstance(config, str):
        yield from locate_modules(config) if _DOTTED_NAME.fullmatch(config) else ()
    elif module_name := getattr(config, "__module__", None):
        yield from ((name, path) for name, path in locate_modules(module_name) if not _is_installed(path))


def _is_installed(path: Path) -> bool:
    directories = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")]
    return any(path.resolve().is_relative_to(Path(directory).resolve()) for directory in directories)


def find_user_modules(config: Any) -> list[SourceModule]:
    """Return the modules that `config` names, and those outside site-packages that they import, sorted by name."""
    modules: dict[str, SourceModule] = {}
    pending = list(_list_references(config))
    while pending:
        name, path = pending.pop()
        if name not in modules:
            modules[name] = SourceModule.read(name, path)
            for imported in () if _is_installed(path) else modules[name].list_imports():
                pending += [found for found in locate_modules(imported) if not _is_installed(found[1])]
    return [modules[name] for name in sorted(modules)]
