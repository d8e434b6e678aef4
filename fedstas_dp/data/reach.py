"""What a user's object leads to, through its attributes and through the names in its code."""

import copy
import dis
import gc
import random
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from functools import lru_cache, partial
from inspect import ismemberdescriptor
from itertools import chain
from logging import Logger
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
CONTAINERS = (dict, list, set, deque)
_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
_LEAVES = (Tensor, np.ndarray, np.generic, Logger, Enum, CodeType, *GENERATORS)
CODE = (FunctionType, type, ModuleType)
_LIBRARIES = {"numpy", "torch", "transformers", "peft", "fedstas_dp", *sys.stdlib_module_names}
_LIBRARIES |= {"PIL", "h5py", "matplotlib", "pandas", "polars", "pyarrow", "scipy", "sklearn"}
CACHE: Any = type(lru_cache(len))
"""The type of a function under `functools.cache` or `lru_cache`."""
_OF_EVERY_LAYER = frozenset(vars(nn.Module()))
_MOST_ITEMS = 10_000  # a longer container is taken to hold data

GLOBALS = threading.RLock()
"""Held while the user's global variables, or the process's generators, are set aside."""

Edges = Callable[[Any], Iterable[Any]]


def reached(root: Any, edges: Edges) -> Iterator[Any]:
    """Each object, other than numbers and text, that `edges` lead to from `root`."""
    seen, waiting = {}, [root]
    while waiting:
        if type(value := waiting.pop()) not in _SCALARS and id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting += () if isinstance(value, _LEAVES) else edges(value)


def held(value: Any) -> list[Any]:
    """The parts of an object that a deep copy copies too."""
    if isinstance(value, CODE):
        return []
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, nn.Module) and _runs_only_torch(value):
        added = [part for name, part in vars(value).items() if name not in _OF_EVERY_LAYER]
        added += [value._buffers] if value._buffers else []
        return [*value._modules.values(), *value._parameters.values(), *added]
    parts = [vars(value)] if type(value).__dictoffset__ else []
    if isinstance(value, (*CONTAINERS, tuple)):
        items = dict.values(value) if isinstance(value, dict) else value
        return [*filter(None, parts), *(() if _is_data(items) else items)]
    return parts + [getattr(value, name, None) for name in slots(type(value))]


def _is_data(items: Collection[Any]) -> bool:
    """Whether these are too many to search, or are numbers and text, or tuples of those."""
    if len(items) > _MOST_ITEMS:
        return True
    kinds = set(map(type, items))
    return (set(map(type, chain.from_iterable(items))) if kinds == {tuple} else kinds) <= _SCALARS


def slots(owner: type) -> list[str]:
    """The attributes that a class of the user's keeps outside a dictionary."""
    kinds = (kind for kind in owner.__mro__ if "__slots__" in vars(kind) and is_users(kind))
    return [name for kind in kinds for name, m in vars(kind).items() if ismemberdescriptor(m)]


def _runs_only_torch(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks
    hooked = any(hooks) or layer._backward_pre_hooks
    return is_stock_layer(layer) and not hooked


def is_stock_layer(layer: nn.Module) -> bool:
    """Its bases count too, since a parametrization gives a layer a new class of torch's."""
    homes = (kind.__module__ for kind in type(layer).__mro__)
    return all(name.startswith("torch.nn.") or name in ("builtins", "typing") for name in homes)


def home(definition: Any) -> str:
    """The name of the Python module that a function, class or module belongs to."""
    name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
    if isinstance(definition, FunctionType):  # `functools.wraps` changes `__module__`.
        name = definition.__globals__.get("__name__")
    return name if isinstance(name, str) else ""


def is_users(definition: Any) -> bool:
    """Whether a function, class or module is outside the libraries known to keep no records."""
    return home(definition).partition(".")[0] not in _LIBRARIES


class Names(NamedTuple):
    """The names in a function's code, with those of the functions that it defines."""

    globals: frozenset[str]
    used: frozenset[str]
    stored: frozenset[str]
    imported: frozenset[str]


@lru_cache(maxsize=4096)
def names(code: CodeType) -> Names:
    """The global names that the code has, and all that it uses, assigns and imports."""
    codes, steps = [code], list[dis.Instruction]()
    for each in codes:
        codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
        steps += dis.get_instructions(each)
    texts = {text for each in codes for text in each.co_consts if isinstance(text, str)}

    def of(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations)

    used = frozenset(name for each in codes for name in each.co_names).union(texts)
    stored = of("STORE_GLOBAL", "STORE_ATTR") | (of("STORE_DEREF") & set(code.co_freevars))
    stored |= texts if "setattr" in used else set()
    return Names(of("LOAD_GLOBAL", "STORE_GLOBAL"), used, stored, of("IMPORT_NAME"))


def _bound(function: FunctionType) -> list[Any]:
    """The values of a function's defaults, attributes, closure and global names."""
    cells = (cell for cell in function.__closure__ or () if cell != CellType())
    named = map(function.__globals__.get, names(function.__code__).globals)
    own = function.__defaults__, function.__kwdefaults__, *vars(function).values()
    return [*own, *(cell.cell_contents for cell in cells), *named]


def named(value: Any) -> list[Any]:
    """What an object holds, its code, and what the user's code names, as `utils.rng` too."""
    if isinstance(value, FunctionType):
        if not is_users(value):  # A decorator, such as `torch.no_grad()`.
            return [getattr(value, "__wrapped__", None)]
        own = names(value.__code__)

        def attributes(found: Any) -> Iterable[Any]:
            if found is value:
                return [*_bound(value), *map(sys.modules.get, own.imported)]
            inside = isinstance(found, ModuleType) and is_users(found)
            return map(vars(found).get, own.used) if inside else ()

        return list(reached(value, attributes))
    if isinstance(value, type):
        kinds = filter(is_users, value.__mro__)
        members = (vars(kind).items() for kind in kinds)
        return [m for items in members for name, m in items if name not in _NOT_FOR_RECORDS]
    if isinstance(value, ModuleType):
        return []
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, CACHE):  # Its table must not be changed, so only the results are given.
        own, table = vars(value), table_of(value)
        parts = *gc.get_referents(value), *table.values()
        return [part for part in parts if part is not own and part is not table]
    if isinstance(value, (*CONTAINERS, tuple, nn.Module, partial)) or slots(type(value)):
        return [*held(value), type(value)]
    # Properties, iterators and caches show their parts only to the garbage collector.
    hidden = [] if type(value).__module__ == "builtins" and not _wraps(value) else [value]
    return [*held(value), type(value), *gc.get_referents(*hidden)]


def table_of(cache: Any) -> dict[Any, Any]:
    """The dictionary whose keys stand for the calls that a cached function remembers."""
    own = vars(cache)
    return [part for part in gc.get_referents(cache) if type(part) is dict and part is not own][-1]


_NOT_FOR_RECORDS = {"__init__", "__annotations__", "__dataclass_fields__", "__orig_bases__"}


def _wraps(value: Any) -> bool:
    bound = isinstance(getattr(value, "__self__", None), GENERATORS)
    return bound or isinstance(value, property | staticmethod | classmethod | Iterator)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, (*CODE, Logger, Enum)):
        return False
    stores = isinstance(value, (*CONTAINERS, *GENERATORS, np.ndarray))
    return stores or bool(type(value).__dictoffset__ or slots(type(value)))


def copied(root: Any, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy whose functions use the copy wherever they used the original.

    `copy.deepcopy` shares functions, so a copy's hooks and lambdas would still read and write the
    original. `memo` gives stand-ins for objects, by id.
    """
    with GLOBALS:
        return _copied(root, {} if memo is None else memo)


def _copied(root: Any, memo: dict[int, Any]) -> Any:
    given = set(memo)
    own = list(reached(root, lambda value: () if id(value) in given else held(value)))
    if not any(isinstance(value, FunctionType) and is_users(value) for value in own):
        return copy.deepcopy(root, memo)
    users: dict[int, list[Any]] = defaultdict(list)

    def edges(value: Any) -> list[Any]:
        rebuilt = isinstance(value, FunctionType) and is_users(value)
        parts = [] if id(value) in given else _bound(value) if rebuilt else held(value)
        for part in parts:
            users[id(part)].append(value)
        return parts

    found = list(reached(root, edges))
    moved = [value for value in own if _is_mutable(value)]
    moved += [value for value in found if memo.get(id(value), value) is not value]
    leading = {id(value) for value in moved}
    for value in moved:
        for user in users[id(value)]:
            if id(user) not in leading:
                leading.add(id(user))
                moved.append(user)
    for value in found:
        if id(value) not in leading:
            memo.setdefault(id(value), value)
    functions = [value for value in moved if isinstance(value, FunctionType)]
    cells = {
        id(cell): (cell, CellType())
        for function in functions
        for cell in function.__closure__ or ()
        if cell != CellType() and id(cell.cell_contents) in leading
    }
    changed = {
        function: [
            name
            for name in names(function.__code__).globals
            if id(function.__globals__.get(name)) in leading
        ]
        for function in functions
    }
    for function in functions:
        closure = tuple(cells.get(id(cell), (cell,))[-1] for cell in function.__closure__ or ())
        scope = dict(function.__globals__) if changed[function] else function.__globals__
        memo[id(function)] = FunctionType(function.__code__, scope, None, None, closure)
    result = copy.deepcopy(root, memo)
    for old, new in cells.values():
        new.cell_contents = copy.deepcopy(old.cell_contents, memo)
    for function in functions:
        twin = memo[id(function)]
        for name in ("__defaults__", "__kwdefaults__", "__dict__", "__name__", "__qualname__"):
            setattr(twin, name, copy.deepcopy(getattr(function, name), memo))
        for name in changed[function]:
            twin.__globals__[name] = copy.deepcopy(function.__globals__[name], memo)
    return result
