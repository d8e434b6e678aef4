"""Copy on write, so that a call of the user's code changes no tensor that is older than it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor, maybe_current_level
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fedstas_dp.data.reach import reached
from fedstas_dp.errors import ModelError

MOST_VALUES = 1 << 20
"""A larger array is not copied for each record merely because the code could write to it."""
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_ASSIGNMENTS = {"__set__", "__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
_OF_AUTOGRAD = {"grad", "_grad", "requires_grad", "requires_grad_", "is_leaf", "register_hook"}
_OF_AUTOGRAD |= {"register_post_accumulate_grad_hook"}
_ACCESSES = "__get__", "__set__", "__delete__"
_BACKWARD = Tensor.backward, torch.autograd.backward


def is_unseen(name: str) -> bool:
    """Whether this may name a way to make a tensor that a function mode does not see."""
    return name.endswith("Tensor") or name == "from_numpy"


@contextmanager
def copy_on_write(unseen: bool, graphs: bool) -> Iterator["CopyOnWrite"]:
    """`unseen` says whether the code has such a name, and `graphs` if it leads to an older graph.

    A dispatch mode sees all new tensors, but it is slow, so only a loop gets one. Under vmap, a
    write to a tensor of unknown age then raises.
    """
    batched = maybe_current_level() is not None
    writes = CopyOnWrite(not (unseen and batched), graphs, undo := ExitStack())
    with undo, writes, _NewTensors(writes.allow) if unseen and not batched else nullcontext():
        yield writes


class _NewTensors(TorchDispatchMode):
    def __init__(self, note: Callable[[list[Any]], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it, which takes a second.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            result = func(*args, **(kwargs or {}))
        if func.__name__.startswith(("empty", "lift_fresh")):
            self._note([result])
        return result


class CopyOnWrite(TorchFunctionMode):
    """At the first write to older memory, a copy takes its place in all of this thread's calls.

    No value is put back, so a later backward pass still finds those that the call wrote. Autograd
    keeps a leaf's gradient, flag and hooks outside that memory, so `undo` puts those back.
    """

    def __init__(self, copies: bool, graphs: bool, undo: ExitStack) -> None:
        self._may_copy, self._graphs, self._undo = copies, graphs, undo
        self._kept: set[int] = set()
        self._own: set[int | None] = {None}
        self._copies: dict[int | None, Tensor] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}

    def allow(self, values: Iterable[Any]) -> None:
        """Let the call write to the tensors among these, which the caller drops or restores."""
        self._own.update(map(_memory, _tensors(values)))

    def current(self, values: Any) -> Any:
        """These values, with the copies in place of the tensors that were written to."""
        return tree_map_only(Tensor, self._stand_in, values) if self._copies else values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        field = getattr(func.__self__, "__name__", "") if name in _ACCESSES else name
        if (
            field in _OF_AUTOGRAD
            and args
            and func is not torch.autograd.grad
            and self._is_leaf(args[0])
        ):
            return self._on_leaf(func, args, kwargs)
        if func in _BACKWARD:
            for leaf in _leaves(_tensors(self.current(args[:1]))):
                self._keep(leaf)
        if self._graphs and func in (*_BACKWARD, torch.autograd.grad):
            kwargs = {**kwargs, "retain_graph": True}  # Or the next record would find it freed.
        for tensor in _tensors(_written(name, args, kwargs)):
            if (memory := _memory(tensor)) not in self._own and memory not in self._copies:
                if not self._may_copy:
                    raise ModelError("it writes in place to a tensor that may outlast the record.")
                size = tensor.untyped_storage().nbytes() // tensor.element_size()
                self._copies[memory] = tensor.detach().as_strided((size,), (1,), 0).clone()
                self.allow([self._copies[memory]])
                self._stand_in(tensor)
        given, keywords = self.current((args, kwargs))
        result = func(*given, **keywords)
        made = set() if name == "__get__" else set(map(_memory, _tensors([result]))) - self._own
        if made:
            self._own |= made.difference(map(_memory, _tensors((given, *keywords.values()))))
        return args[0] if args and result is given[0] else result

    def _on_leaf(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Read or change what autograd keeps for a leaf, whatever stands in for its values."""
        leaf, *rest = args
        trains = leaf.requires_grad
        self._keep(leaf)
        # A backward pass adds to a gradient in place.
        rest = tree_map_only(
            Tensor, lambda t: t if self._is_new(t) else t.clone(), self.current(rest)
        )
        if (result := func(leaf, *rest, **kwargs)) is not leaf:
            self.allow([result])
        if leaf.requires_grad != trains:
            self._stand_ins.pop(id(leaf), None)
        return result

    def _is_leaf(self, value: Any) -> bool:
        """A write can make a constant part of a graph, and then it is a leaf no longer."""
        if not isinstance(value, Tensor) or is_functorch_wrapped_tensor(value):
            return False
        now = self.current(value)
        with torch._C.DisableTorchFunction():
            return value.is_leaf and (value.requires_grad or not now.requires_grad)

    def _is_new(self, tensor: Tensor) -> bool:
        memory = _memory(tensor)
        return is_functorch_wrapped_tensor(tensor) if memory is None else memory in self._own

    def _keep(self, leaf: Tensor) -> None:
        """Have an older leaf's gradient, flag and hooks put back after the call."""
        if not self._is_new(leaf) and id(leaf) not in self._kept:
            self._kept.add(id(leaf))
            with torch._C.DisableTorchFunction():
                hooks = [dict(getattr(leaf, name) or {}) for name in _HOOKS]
                self._undo.callback(_put_back, leaf, leaf.requires_grad, leaf.grad, hooks)
                if leaf.grad is not None:
                    leaf.grad = leaf.grad.detach().clone()

    def _stand_in(self, tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            if (copy := self._copies.get(_memory(tensor))) is None:
                return tensor
            if id(tensor) not in self._stand_ins:
                whole = copy if copy.dtype == tensor.dtype else copy.view(tensor.dtype)
                with torch.enable_grad():
                    view = whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
                    if tensor.requires_grad:  # Its gradient must still reach the tensor.
                        values, view = view.detach(), tensor.clone()
                        view.data = values
                self._stand_ins[id(tensor)] = tensor, view
        return self._stand_ins[id(tensor)][1]


def _put_back(leaf: Tensor, trains: bool, grad: Tensor | None, hooks: list[dict[Any, Any]]) -> None:
    with torch._C.DisableTorchFunction():
        if leaf.requires_grad != trains and leaf.is_leaf:
            leaf.requires_grad = trains
        leaf.grad = grad
        for name, before in zip(_HOOKS, hooks, strict=True):
            if (table := getattr(leaf, name)) is not None:
                table.clear()
                table.update(before)


def _leaves(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The tensors whose gradients a backward pass from these would add to."""
    found = list(reached([t.grad_fn or t for t in outputs], _steps_back))
    return [value for value in found if isinstance(value, Tensor)]


def _steps_back(node: Any) -> Iterable[Any]:
    if isinstance(node, list):
        return node
    return [getattr(node, "variable", None), *(step for step, _ in node.next_functions)]


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Iterable[Any]:
    """The arguments that a function of torch may write to."""
    name = name.partition(".")[0]
    if (name[-1:] == "_" and name[-2:] != "__") or name in _ASSIGNMENTS or kwargs.get("inplace"):
        return args[:1] or [*kwargs.values()][:1]
    if name in ("numpy", "__array__"):
        return args[:1] if args[0].numel() <= MOST_VALUES else ()
    if name in ("batch_norm", "instance_norm"):
        return *args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")
    if kwargs.get("max_norm") and name.startswith("embedding"):
        return args[1:2]
    return [kwargs["out"]] if "out" in kwargs else ()


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _memory(tensor: Tensor) -> int | None:
    """What a tensor shares with its views. A sparse one has none, and one under vmap is new."""
    if is_functorch_wrapped_tensor(tensor) or not torch._C._has_storage(tensor):
        return None
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]
