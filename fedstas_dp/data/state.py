"""Runs a user's model, loss or statistic so that nothing carries from one record to the next."""

import math
import signal
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, lru_cache, partial, partialmethod
from operator import is_
from traceback import walk_tb
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import maybe_current_level
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from fedstas_dp.data import generators as draws
from fedstas_dp.data.fields import Fields, parts_of
from fedstas_dp.data.reach import (
    CACHE,
    CODE,
    CONTAINERS,
    GLOBALS,
    held,
    home,
    is_stock_layer,
    is_users,
    named,
    names,
    reached,
    slots,
    table_of,
)
from fedstas_dp.data.writes import MOST_VALUES, CopyOnWrite, copy_on_write, is_unseen
from fedstas_dp.errors import ModelError

_MISSING = object()
_VALUES = type(None), int, float, str, Tensor, np.ndarray
_ARRAYS = Tensor, np.ndarray
_GLOBAL_HOOKS = [
    vars(nn.modules.module)[f"_global_{kind}_hooks"]
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_SETTINGS: dict[str, Callable[[], Any]] = {
    "set_default_dtype": torch.get_default_dtype,
    "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled,
}
"""The functions of torch that change a setting for the whole process, and how each is read."""

FOR_ANY_VALUES = "vmap: "
"""How an error under vmap starts that no record's values can cause or avoid."""

Place = tuple[Any, str]
"""A dictionary and a key in it, or any other object and one of its attributes."""


class KnownDrawError(ModelError):
    """Python's or NumPy's global generator moved during a call."""


@contextmanager
def no_exit() -> Iterator[None]:
    """Make `sys.exit` an ordinary error, or one record could end the run. A signal still may."""
    try:
        yield
    except SystemExit as stop:
        handlers = reached([*map(signal.getsignal, signal.valid_signals())], _called)
        codes = {handler.__code__ for handler in handlers if isinstance(handler, FunctionType)}
        if any(frame.f_code in codes for frame, _ in walk_tb(stop.__traceback__)):
            raise
        raise RuntimeError(f"it calls sys.exit({stop.code!r})") from stop


def _called(value: Any) -> list[Any]:
    """The handlers in a list, or the function that a call of this one starts in."""
    if isinstance(value, list):
        return [*filter(callable, value)]
    if isinstance(value, MethodType | partial):
        return [value.func if isinstance(value, partial) else value.__func__]
    return [type(value).__call__] if is_users(type(value)) else []


class Isolated:
    """Calls a private copy of the user's code, on one record or under vmap.

    The copy starts each call as it is now. Whatever else its code leads to, such as a global
    dictionary or a class attribute, is put back after the call. A write to any other tensor goes to
    a copy of it. Each draw is secret and belongs to one record, or else the call raises.

    Args:
        apart: The ids of objects that it holds, but that belong to another copy.
        trained: Whether the caller sets its trainable parameters before each call.

    Attributes:
        generators: The random generators of its own, which vmap cannot run.
        runs_own_code: Whether it runs anything but stock layers and losses.
    """

    def __init__(self, function: Any, apart: Collection[int] = (), trained: bool = True) -> None:
        self._function, self.forward = function, getattr(function, "forward", function)
        inside = reached(function, lambda value: [p for p in held(value) if id(p) not in apart])
        self._parts = {id(value): value for value in inside}
        modules = [m for m in self._parts.values() if isinstance(m, nn.Module)]
        self._only_torch = all(map(is_stock_layer, modules))
        parameters = [p for p in self._parts.values() if isinstance(p, nn.Parameter)]
        self._trained = [p for p in parameters if trained and p.requires_grad]
        self._writes: CopyOnWrite | None = None
        self._inside = False
        with GLOBALS:
            self._survey()
        layers = modules if self.runs_own_code else []
        self._flags = [(p, p.requires_grad) for p in parameters if self.runs_own_code]
        tables = [table for m in layers for table in (vars(m), m._parameters)]
        tables += (part for p, _ in self._flags for part in reached(vars(p), held))
        own = {id(part): part for part in (*self._parts.values(), *tables)}
        self._own = [(c, _items(c)) for c in own.values() if isinstance(c, CONTAINERS)]

    def _survey(self) -> None:
        """Find what the code leads to outside the copy."""
        roots = self._function, *(hook for hooks in _GLOBAL_HOOKS for hook in hooks.values())
        found = list(reached(roots, named))
        self.generators = draws.generators_among(found)
        self._scripted = any(isinstance(value, torch.jit.ScriptFunction) for value in found)
        self.runs_own_code = bool(self.generators) or any(map(_is_users_code, found))
        if self.runs_own_code and any(type(value).__module__ == "itertools" for value in found):
            raise ModelError(
                "The code holds an iterator from itertools, which would count the records and "
                "cannot be put back between them. Draw at random from torch instead."
            )
        outside = list(_outside(roots, self._parts)) if self.runs_own_code else []
        layers = (m for m in outside if isinstance(m, nn.Module) or _is_weight(m))
        outside = [part for part in (*outside, *map(vars, layers)) if id(part) not in self._parts]
        mine = {id(vars(m)) for m in self._parts.values() if isinstance(m, nn.Module)}
        self._containers = list(
            {id(c): c for c in outside if isinstance(c, CONTAINERS) and id(c) not in mine}.values()
        )
        self._caches = [c for c in (*outside, *self._parts.values()) if type(c) is CACHE]
        self._arrays = [a for a in (*outside, *self._parts.values()) if type(a) in _ARRAYS]
        self._places, self._stored = _places([*outside, *self._parts.values()])
        code = (value for value in (*outside, *self._parts.values()) if isinstance(value, CODE))
        self._code = list(filter(is_users, code))
        functions = (f for f in found if isinstance(f, FunctionType) and is_users(f))
        used = {name for f in functions for name in (f.__name__, *names(f.__code__).used)}
        self._unseen, self._settings = any(map(is_unseen, used)), used & _SETTINGS.keys()
        self._graphs = any(isinstance(v, Tensor) and not v.is_leaf for v in found)
        self._hooks_tensors = "register_hook" in used
        # A backward pass gets no copy on write, so the weights that it could change are saved.
        hooked = not used.isdisjoint(("backward", "grad", "register_hook"))
        self._weights = [w for w in outside if hooked and _is_weight(w)]
        self._weights += (a for a in self._arrays if _is_weight(a))
        self._surveyed = self._outline()

    def _outline(self) -> list[Any]:
        """What changes when other code, such as a callback, gives the user's code new objects."""
        values = [_get(*place) for place in self._places]
        values += (item for container in self._containers for item in _items(container))
        objects = (value for value in values if not isinstance(value, _VALUES))
        sizes = (len(vars(owner)) for owner in self._code)
        return [*map(id, objects), *sizes, *map(_contents, self._caches)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.record():
            if (writes := self._writes) is None:
                return self._function(*args, **kwargs)
            given = (*args, *kwargs.values())
            writes.allow(parts_of(part) if isinstance(part, Fields) else part for part in given)
            return writes.current(self._function(*args, **kwargs))

    def reset(self) -> dict[int, Any]:
        """Undo what earlier calls did to the copy. Returns its arrays' new clones, by id."""
        clones: dict[int, Any] = {}
        for parameter, trains in self._flags:
            for hooks in parameter._backward_hooks, parameter._post_accumulate_grad_hooks:
                if hooks:
                    hooks.clear()
            if parameter.grad is not None or parameter.requires_grad != trains:
                parameter.requires_grad_(trains).grad = None
        for container, items in self._own:
            if container or items:  # Most are a layer's empty tables of hooks.
                _refill(container, [_cloned(item, clones, math.inf) for item in items])
        return clones

    @contextmanager
    def record(self) -> Iterator[None]:
        """Make all the calls inside, and their backward pass, count as one call."""
        if self._inside:
            yield
            return
        if self._scripted and maybe_current_level() is not None:
            raise ModelError("it calls a TorchScript function, whose errors vmap would share.")
        if self._hooks_tensors and maybe_current_level() is not None:
            raise ModelError(f"{FOR_ANY_VALUES}it names register_hook, which needs plain autograd.")
        with ExitStack() as stack:
            clones = self.reset()
            if self.runs_own_code:
                shared = self._containers or self._places or self._caches or self.generators
                shared = shared or [a for a in self._arrays if id(a) not in self._parts]
                if shared or self._settings or self._outline() != self._surveyed:
                    stack.enter_context(GLOBALS)
                    if self._outline() != self._surveyed:
                        self._survey()
                    stack.enter_context(self._set_aside(clones))
                fixed = [a for a in self._arrays if id(a) not in clones]
                fixed += (weight.detach() for weight in self._weights)
                stack.callback(_set_grad_mode, torch.is_grad_enabled())
                for name in self._settings:
                    stack.callback(getattr(torch, name), _SETTINGS[name]())
                stack.enter_context(_same_memory(p for p, _ in self._flags))
                stack.callback(Snapshot([*fixed, *self._caches]).restore)
                stack.callback(self._drop_added, [len(vars(owner)) for owner in self._code])
                stack.enter_context(draws.restored(self.generators))
                stack.enter_context(self._secret_draws())
                self._writes = stack.enter_context(copy_on_write(self._unseen, self._graphs))
                self._writes.allow((*clones.values(), *self._trained))
                stack.callback(setattr, self, "_writes", None)
            if self.runs_own_code or not self._only_torch:
                stack.enter_context(_no_known_draws())
            self._inside = True
            stack.callback(setattr, self, "_inside", False)
            with no_exit():
                yield

    def _drop_added(self, sizes: list[int]) -> None:
        """Remove the attributes that the call added to a function, class or Python module."""
        for owner, size in zip(self._code, sizes, strict=True):
            for name in list(vars(owner))[size:] if len(vars(owner)) > size else ():
                if name in self._stored:
                    _set(owner, name, _MISSING)

    @contextmanager
    def _set_aside(self, clones: dict[int, Any]) -> Iterator[None]:
        contents = [(container, _items(container)) for container in self._containers]
        values = [(place, _get(*place)) for place in self._places]
        try:
            for container, items in contents:
                _refill(container, [_cloned(item, clones, MOST_VALUES) for item in items])
            for place, value in values:
                _set(*place, _cloned(value, clones, MOST_VALUES))
            yield
        finally:
            for container, items in contents:
                _refill(container, items)
            for place, value in values:
                _set(*place, value)

    @contextmanager
    def _secret_draws(self) -> Iterator[None]:
        batched, default = maybe_current_level() is not None, torch.default_generator
        if batched and self.generators:
            raise ModelError(_OWN_GENERATOR)
        if self.generators or not draws.is_filled(default):
            draws.renew_seeds(*self.generators)
        own = default.get_state()
        watch = draws.SeedWatch(self.generators)
        try:
            with watch:
                yield
        finally:
            if watch.seeded:  # The next record must not go on from a known seed.
                default.set_state(own)
                draws.renew_seeds()
        if batched and watch.seeded:
            raise ModelError(_OWN_GENERATOR)


@contextmanager
def _same_memory(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Put back each parameter's type, shape and memory, which `.double()` or `.data =` changes."""
    with torch._C.DisableTorchFunction():
        before = [(p, data) for p in parameters if _is_plain(data := p.detach())]
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            for parameter, data in before:
                if type(data) is Tensor and _placement(parameter) != _placement(data):
                    # Autograd forgets a leaf's shape only when its type changes.
                    parameter.data = data.new_empty(0, dtype=torch.complex64)
                    parameter.data = data


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


@contextmanager
def _no_known_draws() -> Iterator[None]:
    before = draws.other_states()
    try:
        yield
    finally:
        if drew := draws.other_states() != before:
            draws.set_other_states(before)
    if drew:
        raise KnownDrawError(
            "it draws from Python's or NumPy's global random generator, whose seed may be known. "
            "Draw from torch's, as in torch.rand, which is seeded secretly."
        )


_OWN_GENERATOR = "it seeds or holds a random generator of its own. Draw from torch's global one."


def _set_grad_mode(enabled: bool) -> None:
    if torch.is_grad_enabled() != enabled:
        torch.set_grad_enabled(enabled)


def _is_weight(value: Any) -> bool:
    """Whether autograd or an optimizer may know this tensor, so that no clone can replace it."""
    trains = type(value) is Tensor and value.requires_grad and value.is_leaf
    return trains or isinstance(value, nn.Parameter)


def _is_users_code(value: Any) -> bool:
    return isinstance(value, FunctionType | type) and is_users(value)


def _outside(root: Any, own: dict[int, Any]) -> Iterator[Any]:
    """What the user's own code leads to. An installed library's caches and queues are its own."""
    definitions = (v if isinstance(v, FunctionType | type) else type(v) for v in own.values())
    packages = {home(definition).partition(".")[0] for definition in definitions}

    def is_packaged(definition: Any) -> bool:
        path = getattr(sys.modules.get(name := home(definition)), "__file__", None) or ""
        return "-packages" in path and name.partition(".")[0] not in packages

    def is_library(value: Any) -> bool:
        if isinstance(value, (*CONTAINERS, *_PLAIN)) or hasattr(type(value), "partial_fit"):
            return False
        if isinstance(value, CACHE):
            function = value.__wrapped__
            return not (isinstance(function, CODE) and is_users(function)) or is_packaged(function)
        definition = value if isinstance(value, CODE) else type(value)
        if not is_users(definition):
            return not isinstance(value, FunctionType) and type(value).__name__ != "Namespace"
        return is_packaged(definition)

    def edges(value: Any) -> list[Any]:
        return [part for part in named(value) if id(part) in own or not is_library(part)]

    return reached(root, edges)


_PLAIN = (
    *(tuple, SimpleNamespace, nn.Module, Dataset, Tensor, np.ndarray, MethodType),
    *(partial, partialmethod, property, cached_property, staticmethod, classmethod),
    *(torch.optim.Optimizer, LRScheduler, torch.GradScaler),
)


def changeable(root: Any) -> list[Any]:
    """The containers, arrays, caches and variables that an object and its code lead to."""
    found = list(_outside(root, {id(root): root}))
    stores = (part for part in found if isinstance(part, (*CONTAINERS, CACHE, *_ARRAYS)))
    return [*stores, *_places(found)[0]]


class Snapshot:
    """The contents of what `changeable` gives. Of arrays it keeps the smallest, up to a limit."""

    def __init__(self, parts: Iterable[Any]) -> None:
        unique, room = {id(part): part for part in parts}.values(), 4 * MOST_VALUES
        self._saved = {id(p): (p, _contents(p)) for p in unique if not isinstance(p, _ARRAYS)}
        arrays = (p for p in unique if type(p) in _ARRAYS and _is_plain(p))
        for array in sorted(arrays, key=lambda array: math.prod(array.shape)):
            if (size := math.prod(array.shape)) <= min(room, MOST_VALUES):
                self._saved[id(array)], room = (array, _contents(array)), room - size

    def changed(self, parts: Iterable[Any] | None = None) -> set[int]:
        """The ids of the parts that are not as they were."""
        keys = self._saved if parts is None else self._saved.keys() & map(id, parts)
        return {key for key in keys if not _holds(*self._saved[key])}

    def restore(self, parts: Iterable[Any] | None = None) -> None:
        """Put back these parts, or all. A cache that has new entries is emptied."""
        for part, contents in map(self._saved.__getitem__, self.changed(parts)):
            if isinstance(part, CACHE):
                part.cache_clear()
            elif isinstance(part, CONTAINERS):
                _refill(part, contents)
            elif isinstance(part, tuple):
                _set(*part, *contents)
            else:
                part[...] = contents


def _is_plain(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.writeable and not array.dtype.hasobject
    dense = array.layout == torch.strided and not (array.is_meta or array.is_nested)
    return dense and not array.requires_grad


def _contents(part: Any) -> Any:
    if isinstance(part, CACHE):
        return part.cache_info()[1:]  # Its misses and its size.
    if isinstance(part, _ARRAYS):
        return _cloned(part, {}, math.inf)
    return [_get(*part)] if isinstance(part, tuple) else _items(part)


def _holds(part: Any, contents: Any) -> bool:
    if isinstance(part, _ARRAYS):
        return part.shape != contents.shape or bool(
            ((part == contents) | ((part != part) & (contents != contents))).all()
        )
    now = _contents(part)
    if isinstance(part, CACHE):
        return bool(now == contents)
    return len(now) == len(contents) and all(map(is_, now, contents))


def _places(found: list[Any]) -> tuple[list[Place], set[str]]:
    """The variables that the code assigns or that hold arrays, and all the names it assigns."""
    functions = [f for f in found if isinstance(f, FunctionType) and is_users(f)]
    stored = set[str]().union(*(names(f.__code__).stored for f in functions))
    used = set[str]().union(*(names(f.__code__).used for f in functions))
    places: list[Place] = []

    def add(owner: Any, key: str, assigned: bool) -> None:
        if assigned or _has_arrays(_get(owner, key)):
            places.append((owner, key))

    for function in functions:
        own = names(function.__code__)
        for name in own.globals:
            add(function.__globals__, name, name in own.stored)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            add(cell, "cell_contents", name in own.stored)
        add(function, "__defaults__", False)
    for value in found:
        if isinstance(value, CODE):
            for owner in filter(is_users, getattr(value, "__mro__", [value])):
                for name in used.intersection(vars(owner)):
                    add(owner, name, name in stored)
        else:
            places += [(value, name) for name in slots(type(value))]
    return list({(id(owner), key): (owner, key) for owner, key in places}.values()), stored


def _get(owner: Any, key: str) -> Any:
    if isinstance(owner, type):
        return vars(owner).get(key, _MISSING)
    with suppress(ValueError):  # An empty cell.
        return owner.get(key, _MISSING) if type(owner) is dict else getattr(owner, key, _MISSING)
    return _MISSING


def _set(owner: Any, key: str, value: Any) -> None:
    if _get(owner, key) is value:
        return
    put: Callable[..., None] = dict.__setitem__ if type(owner) is dict else setattr
    drop: Callable[..., None] = dict.__delitem__ if type(owner) is dict else delattr
    drop(owner, key) if value is _MISSING else put(owner, key, value)


def _items(container: Any) -> list[Any]:
    """A container's contents. For a dictionary, its keys and then its values."""
    if not isinstance(container, dict):
        return [*container]
    kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict  # Each has its order.
    return [*kind.keys(container), *kind.values(container)]


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _has_arrays(value: Any) -> bool:
    kind = type(value)
    return kind in _ARRAYS or kind is CACHE or (kind is tuple and any(map(_has_arrays, value)))


def _cache_over(cache: Any) -> Any:
    """A new cache that clones the entries of this one, and adds none to it."""
    cached = lru_cache(None, cache.cache_parameters()["typed"])

    def result(*args: Any, **kwargs: Any) -> Any:
        (this_call := cached(lambda *_, **__: None))(*args, **kwargs)
        if table_of(this_call).keys() <= table_of(cache).keys():
            return _cloned(cache(*args, **kwargs), {}, MOST_VALUES)
        return cache.__wrapped__(*args, **kwargs)

    return cached(result)


def _cloned(value: Any, clones: dict[int, Any], most: float) -> Any:
    """A value with clones for its caches, and for its arrays of at most this many values."""
    if not _has_arrays(value):
        return value
    if type(value) is tuple:
        return tuple(_cloned(part, clones, most) for part in value)
    if type(value) is CACHE:
        return _cache_over(value)
    if math.prod(value.shape) > most or _is_weight(value):
        return value
    if id(value) not in clones:
        clones[id(value)] = value.clone() if type(value) is Tensor else value.copy()
    return clones[id(value)]
