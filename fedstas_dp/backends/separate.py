"""Runs a user's code so that it sees one record at a time, and so cannot mix records."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._ops import HigherOrderOperator
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from fedstas_dp.backends.precision import AS_IF_COMPILING
from fedstas_dp.data.state import FOR_ANY_VALUES
from fedstas_dp.errors import ModelError

NO_BATCHING_RULE = "There is a performance drop because we have not yet implemented"
warnings.filterwarnings("ignore", NO_BATCHING_RULE)

# Under vmap these answer for all records at once. With this answer, each would get the same alone.
_JOINT_CHECKS = {"_is_all_true": True, "_is_any_true": False}
# In torch 2.13, vmap and a loop differ for these, on torch's own samples at unequal ranks.
_WRONG_RULES = {"linalg_solve", "linalg_solve_ex", "linalg_lstsq", "lu_unpack", "index_fill"}
_WRONG_RULES |= {"index_fill_", "segment_reduce", "_segment_reduce", "native_group_norm"}
PLAIN_TENSORS = frozenset((Tensor, nn.Parameter))

log = logging.getLogger(__name__)


class _Unfit(ModelError):
    """An operation that may not run under vmap."""


def _has_wrong_rule(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "index_select":
        index = kwargs["index"] if "index" in kwargs else args[-1]
        return not index.dim() and is_functorch_wrapped_tensor(index)
    return name in _WRONG_RULES or (name == "roll" and bool(args) and not args[0].dim())


def _has_subclass(values: Iterable[Any]) -> bool:
    """Whether a tensor among these has code of its own for torch's operations."""
    for value in values:
        if (kind := type(value)) in PLAIN_TENSORS:
            continue
        if kind in (list, tuple):
            if _has_subclass(value):
                return True
        elif issubclass(kind, Tensor) and (
            kind.__torch_function__ is not nn.Parameter.__torch_function__
            or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        ):
            return True
    return False


@contextmanager
def under_vmap() -> Iterator[None]:
    """The settings for a user's code under vmap. A hook on saved tensors would see all records."""
    fault = f"{FOR_ANY_VALUES}it has hooks on saved tensors, as checkpointing does."
    with AS_IF_COMPILING, disable_saved_tensors_hooks(fault):
        yield


class Unshared(TorchFunctionMode):
    """Fails a pass under vmap in which the code could have learnt something of another record.

    vmap lets values steer Python in two ways: by an error that one record raises for all, and by
    the checks that distributions make. Code that caught either would take its fallback for every
    record. A custom autograd function would do so unseen, and can bring its own rule for vmap.
    The code of a tensor subclass runs unseen too, and can run below vmap, on all the records.
    """

    _fault: Exception | None = None
    hopeless = False
    """Whether the last pass would have failed on each of its records alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        try:
            if isinstance(func, HigherOrderOperator):
                raise _Unfit("it has an autograd function or control-flow operator of its own.")
            if _has_subclass(args) or (kwargs and _has_subclass(kwargs.values())):
                raise _Unfit("it uses a tensor subclass with operations of its own.")
            if _has_wrong_rule(name, args, kwargs or {}):
                raise _Unfit(f"vmap's rule for {name} can mix records.")
            result = self.run(func, args, kwargs or {})
        except Exception as error:
            self._fault = self._fault or error
            raise
        if name in _JOINT_CHECKS and bool(result) != _JOINT_CHECKS[name]:
            self._fault = self._fault or ModelError("a value fails a check of its range.")
        return result

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        fault, self._fault = self._fault, None
        cause = fault or error[1]
        self.hopeless = isinstance(cause, _Unfit) or str(cause).startswith(FOR_ANY_VALUES)
        if fault is not None and error[0] is None:
            raise fault


def by_record(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply a function of one record to each row, and stack the results.

    It runs under `torch.func.vmap`, or plainly on each record that vmap cannot run. Random draws
    are independent for each record. The function may change its arguments in place.

    Args:
        function: Takes one row of each tensor, with no batch axis, and returns a tensor.
        *tensors: Records on the first axis. With no rows, a row of zeros gives the result's shape.
    """
    if not len(tensors[0]):
        return by_record(function, *(t.new_zeros(1, *t.shape[1:]) for t in tensors))[:0]
    return _in_halves(function, function, tensors)


def by_record_or_zero(function: Callable[..., Tensor], width: int, *tensors: Tensor) -> Tensor:
    """`by_record` for a function that gives `width` values, with zeros for a record that raises.

    Only the data holder is told. Raising would reveal the record.
    """

    def flat(*row: Tensor) -> Tensor:
        return function(*row).reshape(width)

    def or_zero(*row: Tensor) -> Tensor:
        try:
            return flat(*row)
        except Exception as error:
            log.warning("A function fails on a record, which contributes zero: %s", error)
            return torch.zeros(width, device=tensors[0].device)

    if not len(tensors[0]):
        return torch.zeros(0, width, device=tensors[0].device)
    return _in_halves(flat, or_zero, tensors)


def _in_halves(
    function: Callable[..., Tensor], alone: Callable[..., Tensor], tensors: Sequence[Tensor]
) -> Tensor:
    """`function` under vmap, and `alone` for just the records that vmap cannot run by themselves.

    The two can give different results, so one record's error may not choose for another record.
    """
    watch, count = Unshared(), len(tensors[0])

    def watched(*row: Tensor) -> Tensor:
        with watch:
            return function(*row)

    # A fault of the function's own is raised again by the loop.
    with suppress(Exception), under_vmap():
        return torch.func.vmap(watched, randomness="different")(*(t.clone() for t in tensors))
    if count == 1 or watch.hopeless:
        return torch.stack([alone(*(t.clone() for t in row)) for row in zip(*tensors, strict=True)])
    halves = slice(count // 2), slice(count // 2, None)
    return torch.cat([_in_halves(function, alone, [t[half] for t in tensors]) for half in halves])
