"""Import a user's file of functions as Python would, and only once however many flags name the file."""

import ast
import asyncio
import importlib
import importlib.util
import os
import sys
from collections.abc import Collection, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

from surefit.base import storage
from surefit.base.signals import Abandoned

_imported: dict[Path, tuple[dict[Path, bytes], ModuleType]] = {}


def import_file(path: Path) -> ModuleType:
    """The file runs again only if it, or a file that it imports, has changed, as may happen in a notebook."""
    path = path.resolve()
    sources = {file: file.read_bytes() for file in with_its_imports(path).values()}
    if path in _imported and _imported[path][0] == sources:
        return _imported[path][1]
    if path in _imported:
        _forget(sources)

    root = _root_of(path)
    sys.path += [str(folder) for folder in {root, path.parent} if str(folder) not in sys.path]
    importlib.invalidate_caches()
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    module = sys.modules.get(name)
    # The user's own program may have imported the file already, and then shares that module with us.
    is_imported_by_user = path not in _imported and getattr(module, "__file__", None) == str(path)
    if not (module and is_imported_by_user):
        module = _run(sources[path], path, name if _is_free(name, path) else _unique_name(path))
    _imported[path] = sources, module
    return module


def _forget(files: Collection[Path]) -> None:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import on `getattr`
        if isinstance(file, str) and Path(file) in files:
            del sys.modules[name]
            with suppress(OSError):  # cached bytecode may miss an edit within the same second
                os.remove(importlib.util.cache_from_source(file))


def _root_of(path: Path) -> Path:
    """The folder above any package that the file is in, so that relative imports work."""
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


def with_its_imports(path: Path) -> dict[str, Path]:
    """The file and the nearby files that it may import, by relative path. None of their code runs."""
    path = path.resolve()
    root = _root_of(path)
    found: dict[str, Path] = {}
    waiting = [path]
    while waiting:
        file = waiting.pop()
        if file.is_file() and file.is_relative_to(root) and file not in found.values():
            found[file.relative_to(root).as_posix()] = file
            waiting += _possible_imports(file, {root, path.parent})
    return found


def _possible_imports(file: Path, folders: set[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError, OSError):  # importing it will tell the user
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level = getattr(node, "level", 0)  # the number of dots in a relative import
        package = getattr(node, "module", None) or ""
        starts: Collection[Path] = file.parents[level - 1 : level] if level else folders
        for start, alias in product(starts, node.names):
            parts = f"{package}.{alias.name}".strip(".").split(".")
            if parts[0] == "surefit":
                continue
            for depth in range(1, len(parts) + 1):
                module = start.joinpath(*parts[:depth])
                yield from (module.with_suffix(".py"), module / "__init__.py")


def _is_free(name: str, path: Path) -> bool:
    """Whether importing `name` finds this very file. A user's math.py must not replace Python's own."""
    try:
        found = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return False
    return bool(found and found.origin and Path(found.origin).resolve() == path)


def _unique_name(path: Path) -> str:
    return f"_user_code_{storage.hash_value(str(path))[:8]}"


def _run(source: bytes, path: Path, name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    # A process pool finds a function by its module's name.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:  # from the source, since cached bytecode may miss an edit within the same second
        exec(compile(source, str(path), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def wait_for(coroutine: Coroutine) -> Any:
    """Run a coroutine of the user's, and return its result.

    All coroutines share one event loop, which their locks need. That loop has its own thread, because a
    notebook's main thread already runs one.
    """
    thread, runner = _loop()
    future = thread.submit(runner.run, coroutine)
    try:
        while not future.done():  # a signal that comes just before an endless wait would go unnoticed
            wait([future], 1)
        return future.result()
    except (Abandoned, KeyboardInterrupt):
        # The coroutine may block its event loop for good, so a notebook's next run needs a new loop.
        _loop.cache_clear()
        raise


@cache
def _loop() -> tuple[ThreadPoolExecutor, asyncio.Runner]:
    return ThreadPoolExecutor(1), asyncio.Runner()
