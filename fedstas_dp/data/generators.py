"""Secret seeds for the random generators of a user's code, and a watch for any other seed.

Draws are dealt to records by position, so one more record shifts those of all that follow it. That
changes nothing in distribution only while the draws are secret and independent.
"""

import pickle
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from fedstas_dp.data.reach import GENERATORS, GLOBALS, named, reached

# In torch's saved CPU state, the Mersenne Twister's 32-bit words take 8 bytes each from byte 24.
_FIRST_BYTE, WORDS = 24, 624
_MARK = 0x6F1D_93B7_2C48_E5A1
"""The `initial_seed` of a torch generator whose state we filled. Seeding it replaces the mark."""
_NUMPY: Any = np.random.bit_generator
_NUMPY_LOCK = "RLock" if hasattr(_NUMPY, "RLock") else "Lock"
_NUMPY_MARK = np.random.SeedSequence(_MARK)
"""The `seed_seq` of a `RandomState` that we seeded. Seeding it replaces the mark."""
_COMMON: list[Any] = [
    torch.default_generator,
    vars(random)["_inst"],
    vars(np.random.mtrand)["_rand"],
]
_, _PYTHON_GLOBAL, _NUMPY_GLOBAL = _COMMON


def held_generators(root: Any) -> list[Any]:
    """The random generators that an object or its code leads to, apart from the global ones."""
    return generators_among(reached(root, named))


def generators_among(values: Iterable[Any]) -> list[Any]:
    found = (value for value in values if isinstance(value, GENERATORS))
    return [g for g in found if not isinstance(g, random.SystemRandom) and g not in _COMMON]


def secret_rng() -> np.random.Generator:
    """A new generator, seeded from torch's, which a site seeds secretly for each release."""
    return np.random.default_rng(torch.randint(1 << 62, (4,)).tolist())


class _Alike:
    """Gives each generator one public state, so that none follows how many there are."""

    def integers(self, *args: Any, **kwargs: Any) -> Any:
        return np.random.default_rng(0).integers(*args, **kwargs)


ALIKE: Any = _Alike()


def reseed(generators: list[Any], rng: np.random.Generator) -> None:
    for generator in generators:
        words = rng.integers(1 << 32, size=WORDS, dtype=np.uint32)
        if isinstance(generator, torch.Generator):
            fill_generator(generator, words)
        elif isinstance(generator, random.Random):
            generator.seed(words[:8].tobytes())
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(words[:8]).state
        else:
            bits = generator._bit_generator
            if bits.seed_seq is not _NUMPY_MARK:
                bits.__setstate__((bits.state, _NUMPY_MARK))
            twister = isinstance(bits, np.random.MT19937)
            state = ("MT19937", words.tolist(), WORDS) if twister else type(bits)(words[:8]).state
            generator.set_state(state)


def renew_seeds(*generators: Any) -> None:
    """Seed torch's global generators and these from the CPU's, under vmap or any mode too."""
    with _plain_torch():
        reseed([torch.default_generator, *generators], rng := secret_rng())
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(int(rng.integers(1 << 63)))


def fill_generator(generator: torch.Generator, words: np.ndarray) -> None:
    """Set a generator's whole state, since on the CPU `manual_seed` keeps only 32 bits."""
    on_cpu = generator.device.type == "cpu"
    generator.manual_seed(_MARK if on_cpu else int(words.view(np.uint64)[0]))
    if on_cpu:
        state = generator.get_state()
        state.numpy()[_FIRST_BYTE : _FIRST_BYTE + 8 * WORDS].view(np.uint64)[:] = words
        generator.set_state(state)


def is_filled(generator: torch.Generator) -> bool:
    """Whether nothing has seeded a generator since `fill_generator`. Only the CPU's show it."""
    return generator.initial_seed() == _MARK


class SeedWatch(TorchFunctionMode):
    """Notes whether this thread's code makes or seeds a generator of torch, NumPy or Python.

    Args:
        generators: Those that were just given to `reseed`.
    """

    _lock, _open = threading.Lock(), list["SeedWatch"]()
    _numpy_lock = getattr(_NUMPY, _NUMPY_LOCK)

    def __init__(self, generators: list[Any]) -> None:
        self._generators, self._thread = generators, threading.get_ident()
        self.seeded = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for value in (torch.default_generator, *args, *(kwargs.values() if kwargs else ())):
            if torch.Generator in type(value).__mro__ and not is_filled(value):
                self.seeded |= self._is_foreign(value)
        return func(*args, **(kwargs or {}))

    def _is_foreign(self, generator: torch.Generator) -> bool:
        return generator.device.type == "cpu" or generator not in self._generators

    def __enter__(self) -> "SeedWatch":
        with self._lock:
            if not self._open:
                # Each new NumPy generator makes a lock, and Python's `seed` sets an attribute.
                # Neither depends on the name under which the user's code imported them.
                setattr(_NUMPY, _NUMPY_LOCK, self._new_lock)
                random.Random.__setattr__ = self._set_attribute  # type: ignore[assignment]
            self._open.append(self)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with self._lock:
            self._open.remove(self)
            if not self._open:
                setattr(_NUMPY, _NUMPY_LOCK, SeedWatch._numpy_lock)
                del random.Random.__setattr__
        self.seeded |= not is_filled(torch.default_generator) or any(
            generator._bit_generator.seed_seq is not _NUMPY_MARK
            for generator in self._generators
            if isinstance(generator, np.random.RandomState)
        )

    @classmethod
    def _note(cls) -> None:
        for watch in tuple(cls._open):
            watch.seeded |= watch._thread == threading.get_ident()

    @classmethod
    def _new_lock(cls) -> Any:
        cls._note()
        return cls._numpy_lock()

    @staticmethod
    def _set_attribute(generator: random.Random, name: str, value: Any) -> None:
        if sys._getframe(1).f_code is random.Random.seed.__code__:
            SeedWatch._note()
        object.__setattr__(generator, name, value)


def other_states() -> tuple[Any, Any]:
    """The states of Python's and NumPy's global generators, which compare with `==`."""
    return _PYTHON_GLOBAL.getstate(), pickle.dumps(_NUMPY_GLOBAL.get_state(legacy=False))


def set_other_states(states: tuple[Any, Any]) -> None:
    _PYTHON_GLOBAL.setstate(states[0])
    _NUMPY_GLOBAL.set_state(pickle.loads(states[1]))


@contextmanager
def restored(generators: list[Any]) -> Iterator[None]:
    """Put these generators back afterwards, since how far they have moved follows a record."""
    with ExitStack() as stack:
        for generator in generators:
            if isinstance(generator, torch.Generator):
                with _plain_torch():
                    stack.callback(_set_state, generator, generator.get_state())
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
            elif isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
            else:
                stack.callback(generator.set_state, generator.get_state(legacy=False))
        yield


@contextmanager
def forked(seed: int | None = None) -> Iterator[None]:
    """Put torch's global generators back afterwards, on the CPU and any GPU that is in use."""
    with restored(generators := [torch.default_generator, *torch.cuda.default_generators]):
        if seed is not None:
            for generator in generators:
                generator.manual_seed(seed)
        yield


def _set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    with _plain_torch():
        generator.set_state(state)


@contextmanager
def _plain_torch() -> Iterator[None]:
    with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def seeded(generators: list[Any], rng: np.random.Generator) -> Iterator[SeedWatch]:
    """Seed these generators and the global ones from `rng`, and then put them all back."""
    with GLOBALS, restored(generators):
        own, others = torch.get_rng_state(), other_states()
        reseed(generators := [*_COMMON, *generators], rng)
        try:
            with SeedWatch(generators) as watch:
                yield watch
        finally:
            torch.set_rng_state(own)
            set_other_states(others)
