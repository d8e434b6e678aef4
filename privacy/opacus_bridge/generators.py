"""Keeps secret every random generator that dropout or a data set's augmentations draw from.

Under a known seed, the draw that a record gets follows its place in the batch. One more record
would then change the draws, and so the gradients, of all that come after it. And a generator's
state shows how many values it has given, and so the batch's size, until it is seeded again.
"""

import gc
import random
import secrets
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_KINDS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "scipy", "pandas", "pyarrow", "PIL"}
_MOST_ITEMS, _MOST_OBJECTS = 256, 5000  # A longer container holds records.
_TWISTER = slice(3, 627)  # The Mersenne Twister's words, in the state of torch's CPU generator.
_secret_seeds: dict[torch.Generator, int] = {}
_found: dict[int, Any] = {}  # The generators of the data set that was last fetched from.


def reseed() -> None:
    """Give secret seeds to the generators of Python, NumPy and torch, and the data set's own."""
    for generator in _found.values():
        _seed(generator)
    random.seed()
    np.random.seed()  # noqa: NPY002
    _secret_seeds.clear()
    keep_secret()


def keep_secret() -> None:
    """Seed torch's global generators again if the loop has seeded them since the last time."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    for generator in generators:
        if _secret_seeds.get(generator) != generator.initial_seed():
            _seed(generator)
            _secret_seeds[generator] = generator.initial_seed()


def _seed(generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)().state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(secrets.randbits(63))
        if generator.device.type == "cpu":  # It takes only 32 bits of a seed.
            state = generator.get_state()
            words = state.numpy().view(np.uint64)[_TWISTER]
            words[:] = np.frombuffer(secrets.token_bytes(4 * len(words)), np.uint32)
            generator.set_state(state)
    else:
        generator.seed()


def find(fetcher: Any) -> bool:
    """Note the generators that this fetcher reaches, and say whether any is new."""
    parts, before = reachable(fetcher.dataset, fetcher.collate_fn), _found.copy()
    _found.clear()
    _found.update({id(each): each for each in parts if issubclass(type(each), _KINDS)})
    return not _found.keys() <= before.keys()


def reachable(*roots: object) -> list[Any]:
    """What is in these objects' attributes and in the globals that their code names."""
    queue, seen = list(roots), set(map(id, roots))
    for each in queue:
        if len(queue) > _MOST_OBJECTS:
            break
        for part in _parts(each):
            if id(part) not in seen and (gc.is_tracked(part) or type(part) in (dict, *_KINDS)):
                seen.add(id(part))
                queue.append(part)
    return queue


def _parts(each: Any) -> Iterable[Any]:
    kind = type(each)
    if issubclass(kind, (*_KINDS, ModuleType, torch.Tensor)):
        return ()
    if issubclass(kind, type | FunctionType):
        if str(each.__module__).partition(".")[0] in _LIBRARIES - {"__main__"}:
            return ()
        if kind is not FunctionType:
            return [*vars(each).values(), *each.__bases__]
        names = _names(each.__code__)
        named = [each.__globals__.get(name) for name in names]
        named += [vars(m).get(name) for m in named if type(m) is ModuleType for name in names]
        return [*named, each.__closure__, each.__defaults__, each.__kwdefaults__]
    if issubclass(kind, list | tuple | dict | set) and len(each) > _MOST_ITEMS:
        return ()
    return gc.get_referents(each)


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
