"""The forms in which a caller may give records, and how each is read.

The form, types and shape are public, so no one record may choose them. Each is either declared by a
container (an array, a data frame, a dictionary or a Dataset), or is found for every record alone
and must be the same for all. A mixture is refused, and so is data that leaves one of them open.
"""

import logging
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fedstas_dp.data.fields import parts_of
from fedstas_dp.data.inert import active_type
from fedstas_dp.data.lazy import Columns, as_tensor, form, scanned
from fedstas_dp.data.owners import Trail
from fedstas_dp.data.reads import EarlierReads
from fedstas_dp.data.streams import listed
from fedstas_dp.errors import DataError

Pair = tuple[Tensor, Tensor]
_TEST = "the test set"
_ROLES = "inputs", "targets"
_ALL_EMPTY = "every client is empty, so the shape of a record is unknown"
log = logging.getLogger(__name__)


class Gathered(NamedTuple):
    """All clients' records and the test set. `ids` and `trails` have the test set's last."""

    inputs: Any
    targets: Any
    held: Any
    sizes: list[int]
    ids: list[Any]
    trails: list[Trail | None]


def gathered(clients: Mapping[str, Any], test: Any) -> Gathered:
    """Read the clients, whose keys name them in an error, and the test set if there is one."""
    holders = {**clients, **({} if test is None else {_TEST: test})}
    given = {owner: _parts(source, owner) for owner, source in holders.items()}
    for owner, part in given.items():
        _check_inert(part, owner)
    if (several := _is_several(given)) or _is_lazy(given):
        return _lazily(given, list(clients), several)
    return _as_tensors(given, list(clients))


def column_names(sources: Sequence[Any]) -> tuple[str, ...]:
    """Those of the first inputs that are a data frame."""
    inputs = (source[0] for source in sources if isinstance(source, tuple | list) and source)
    frames = (each for each in inputs if hasattr(each, "columns"))
    return tuple(map(str, next((getattr(f, "column_names", f.columns) for f in frames), ())))


def _as_tensors(given: dict[str, Any], owners: list[str]) -> Gathered:
    converted = _as_pairs(given)
    pairs, held = [converted.get(owner) for owner in owners], converted.get(_TEST)
    # An empty list has no shape or type of its own, so only rows are compared if there are any.
    compared = [(o, pair) for o, pair in zip(owners, pairs, strict=True) if pair and len(pair[0])]
    if not compared:
        parts = (part for owner in owners for part in given[owner][:2] or [()])
        if any(isinstance(part, Sequence) for part in parts):
            raise DataError(_ALL_EMPTY)
        compared = [(owner, converted[owner]) for owner in owners]
    if _TEST in given:
        if held is None or not len(held[0]):
            raise DataError("the test set is empty")
        compared.append((_TEST, held))
    _check_alike(compared)

    inputs, targets = compared[0][1]
    filled = [pair for pair in pairs if pair and len(pair[0])] or [(inputs[:0], targets[:0])]
    inputs, targets = (torch.cat(part).contiguous() for part in zip(*filled, strict=True))
    _check_labels(targets)
    _check_finite(_not_finite((inputs, targets)), len(inputs), "training")
    if held:
        _check_finite(_not_finite(held), len(held[0]), "test")
    sizes = [len(pair[0]) if pair else 0 for pair in pairs]
    ids = [_ids(given.get(owner, ())) for owner in (*owners, _TEST)]
    return Gathered(inputs, targets, held, sizes, ids, [None] * len(ids))


def _lazily(given: dict[str, Any], owners: list[str], several: bool) -> Gathered:
    sources = {owner: _source(part, owner, several) for owner, part in given.items()}
    test, held = sources.pop(_TEST, None), None
    public_ids: list[Any] = [()]
    public_trails: list[Trail | None] = [None]
    streamed = {owner: Trail([]) for owner in given}
    by_index = (() if isinstance(s, Columns | IterableDataset) else s for s in sources.values())
    earlier = EarlierReads(list(by_index))
    if test is not None:  # Before any private record is read, which could change what it gives.
        if not len(test := _indexed(test, _TEST, streamed[_TEST])):
            raise DataError("the test set is empty")
        public, public_ids, public_faulty, public_trails = scanned({_TEST: test}, None)
    sources = {owner: _indexed(source, owner, streamed[owner]) for owner, source in sources.items()}
    if not any(sizes := list(map(len, sources.values()))):
        raise DataError(_ALL_EMPTY)
    records, ids, faulty, trails = scanned(sources, earlier)
    if any(part.shape == (0,) for part in (*parts_of(records.like[0]), records.like[1])):
        raise DataError("an input or the target is empty in every record, so its type is unknown")
    if faulty and records.in_memory and not records.like[1].dim():
        _check_labels(records.labels())
    _check_finite(faulty, len(records), "training")
    if test is not None:
        if form(public.like, 1) != form(records.like, 1):
            raise DataError("the test set's records differ in form from the clients'")
        _check_finite(public_faulty, len(public), "test")
        held = public, public
    found = zip((*owners, _TEST), ids + public_ids, strict=True)
    ids = [own or _ids(given.get(owner, ())) for owner, own in found]
    trails += public_trails
    for trail, stream in zip(trails, streamed.values(), strict=False):
        if trail and stream.stores:
            trail.stores, trail.unpaired = stream.stores, stream.unpaired
            trail.origins = [a or b for a, b in zip(stream.origins, trail.origins, strict=True)]
    return Gathered(records, records, held, sizes, ids, trails)


def _indexed(source: Any, owner: str, trail: Trail) -> Any:
    """The source, or the items of a stream, which cannot be read by position."""
    if not isinstance(source, IterableDataset):
        return source
    items: Any = listed(source, owner, owner != _TEST, trail)
    return Subset(items, range(len(items)))


def _parts(source: Any, owner: str) -> Any:
    """One holder's Dataset, its inputs, targets and any person ids, or nothing if it is empty."""
    if isinstance(source, DataLoader):
        raise DataError(
            f"{owner} is a DataLoader. Pass its dataset, since a run draws its own batches"
        )
    if isinstance(source, Dataset):
        tensors, rows = stored_tensors(source)
        if not tensors:
            return source
        return tensors if rows is None else [tensor[rows] for tensor in tensors]
    if not isinstance(source, tuple | list) or len(source) not in (0, 2, 3):
        raise DataError(
            f"{owner} must be an (inputs, targets) pair, an (inputs, targets, person_ids) triple "
            "or a torch Dataset"
        )
    return source


def _check_inert(part: Any, owner: str) -> None:
    """Only a whole Dataset is read with secret seeds and watched, so nothing else may run code."""
    for place, values in enumerate(() if isinstance(part, Dataset) else part):
        if kind := active_type(values, deep=place < 2):
            raise DataError(
                f"{owner} has a {kind.__name__} among its arrays, which may compute its values as "
                "they are read. Pass stored values, such as a tensor, or give the whole holder as "
                "one torch Dataset: `StackDataset(inputs, targets)`, or for several inputs "
                "`StackDataset(StackDataset(image=images, age=ages), targets)`. StackDataset is "
                "in torch.utils.data"
            )


def stored_tensors(dataset: Any) -> tuple[Sequence[Tensor], Tensor | None]:
    """The tensors of a Dataset that does nothing but index them, and its rows unless it has all."""
    if type(dataset) is not Subset:
        plain = type(dataset) is TensorDataset and len(dataset.tensors) in (2, 3)
        return dataset.tensors if plain else (), None
    tensors, rows = stored_tensors(dataset.dataset)
    if not tensors:
        return (), None
    rows = torch.arange(len(tensors[0])) if rows is None else rows
    return tensors, rows[torch.as_tensor(dataset.indices, dtype=torch.long)]


def _is_several(given: dict[str, Any]) -> bool:
    """Whether tuples of inputs hold several arrays. A square one follows the other holders."""
    pairs = {owner: p[:2] for owner, p in given.items() if not isinstance(p, Dataset) and p}
    fitting = [owner for owner, pair in pairs.items() if is_several(*pair)]
    several = [owner for owner in fitting if len(pairs[owner][0]) != len(pairs[owner][1])]
    others = pairs.keys() - fitting
    single = [owner for owner in pairs if owner in others and _length(pairs[owner][1])]
    if several and single:
        raise DataError(
            f"{several[0]} gives a tuple of inputs with a row for each target, but {single[0]} "
            "does not. Give them the same form"
        )
    if fitting and not several and not single:
        raise DataError(
            f"the tuple of {fitting[0]} has as many parts as targets, so it may hold records or "
            "several inputs. Pass one array, or a dictionary of them"
        )
    return bool(several)


def is_several(inputs: Any, targets: Any) -> bool:
    """Whether the inputs can be several arrays. `zip(*records)` gives two tuples, of records."""
    if not isinstance(inputs, tuple) or isinstance(targets, tuple) or not inputs:
        return False
    return all(_length(part) == _length(targets) != -1 for part in inputs)


def _length(values: Any) -> int:
    return len(values) if isinstance(values, Sized) and getattr(values, "ndim", True) else -1


def _is_lazy(given: dict[str, Any]) -> bool:
    """Whether the records may differ in length, by their types. Their lengths are private."""
    if any(isinstance(p, Dataset) or (p and isinstance(p[0], Mapping)) for p in given.values()):
        return True
    ragged = {o: _is_ragged(p, o) for o, p in given.items() if p and _length(p[1]) > 0}
    if ragged.pop(_TEST, False):
        return True
    if len(example := {kind: owner for owner, kind in ragged.items()}) > 1:
        raise DataError(
            f"{example[True]} gives a list of sequences, but {example[False]} gives a table, so "
            "one record could decide how all are read. Give every client the same form, with "
            "torch.stack(records) or list(tensor)"
        )
    return True in example


def _is_ragged(part: Any, owner: str) -> bool:
    """Whether a holder has a list of arrays or of lists of ids. Lists with floats are a table."""

    def is_sequence(row: Any) -> bool:
        if isinstance(row, list):
            return set(map(type, row)) <= {int}
        return getattr(row, "ndim", 0) > 0

    lists = (values for values in part[:2] if isinstance(values, list))
    kinds = [] if hasattr(part[0], "columns") else [set(map(is_sequence, rows)) for rows in lists]
    if {True, False} in kinds:
        raise DataError(
            f"{owner} has a list that mixes sequences (arrays, or lists of whole numbers) with "
            "rows with floats or other values. Pass an array of the type that you mean"
        )
    return {True} in kinds


def _source(part: Any, owner: str, several: bool) -> Any:
    if isinstance(part, Dataset):
        return part
    inputs, targets = part[:2] or ([], [])
    if isinstance(inputs, tuple) and not (several and is_several(inputs, targets)):
        inputs = list(inputs)

    def column(values: Any) -> Any:
        """Values that are indexed by position, which a pandas Series is not."""
        if not isinstance(values, Sized) or len(values) != len(targets):
            raise DataError(f"{owner} needs one target for each row of each of its inputs")
        if hasattr(values, "columns"):
            raise DataError(f"{owner} gives a data frame, which cannot be mixed with other forms")
        return values.tolist() if hasattr(values, "iloc") else values  # type: ignore[attr-defined]

    if isinstance(inputs, Mapping):
        return Columns({name: column(part) for name, part in inputs.items()}, column(targets))
    inputs = tuple(map(column, inputs)) if isinstance(inputs, tuple) else column(inputs)
    return Columns(inputs, column(targets))


def _ids(part: Any) -> Any:
    return part[2] if not isinstance(part, Dataset) and len(part) == 3 else ()


def _as_pairs(given: dict[str, Sequence[Any]]) -> dict[str, Pair]:
    """The tensors of each holder that has anything at all."""
    inputs, targets = ({owner: part[k] for owner, part in given.items() if part} for k in (0, 1))
    if any(hasattr(value, "columns") for value in (*inputs.values(), *targets.values())):
        from fedstas_dp.data.frames import matched

        first = next(iter(given))
        if not hasattr(rows := inputs.get(first, ()), "columns") and not len(rows):
            # Another client's order would show that this one is empty.
            raise DataError(
                f"{first} comes first, so its data frame gives the order of the columns. "
                "Give it a frame with no rows, such as frame[:0]"
            )
        inputs, targets = matched(inputs, floats=True), matched(targets, floats=False)
    return {owner: _as_pair(inputs[owner], targets[owner], owner) for owner in inputs}


def _as_pair(inputs: Any, targets: Any, owner: str) -> Pair:
    """One holder's tensors in the types that a run uses."""
    given = inputs, targets
    inputs, targets = as_tensor(inputs, owner), as_tensor(targets, owner)
    if not inputs.ndim or not targets.ndim or len(inputs) != len(targets):
        raise DataError(
            f"{owner} needs one target for each input, but has inputs of shape "
            f"{tuple(inputs.shape)} and targets of shape {tuple(targets.shape)}"
        )
    for role, values, whole in zip(_ROLES, given, (inputs, targets), strict=True):
        if isinstance(values, Sequence):  # NumPy gave it the widest of its records' types.
            kinds = {np.asarray(row).dtype for row in values}
            own = (as_tensor(np.zeros(0, kind), owner) for kind in kinds)
            if len({_run_type(tensor, role) for tensor in (whole, *own)}) > 1:
                raise DataError(
                    f"the {role} of {owner} mix integers with numbers of another type, so one "
                    "record could decide the type of all. Pass an array of the type that you mean"
                )
    return inputs.to(_run_type(inputs, "inputs")), targets.to(_run_type(targets, "targets"))


def _run_type(values: Tensor, role: str) -> torch.dtype:
    if values.is_floating_point() or (role, values.dtype) == ("inputs", torch.bool):
        return torch.float32
    return values.dtype if role == "inputs" else torch.int64


def _check_labels(targets: Tensor) -> None:
    if (missing := targets.isnan()).any() and not (targets[~missing] % 1).any():
        raise DataError(
            "the targets are whole numbers with some missing. One missing label turns classes into "
            "floats, and so the task into regression. Leave out the records that have no target"
        )


def _not_finite(pair: Pair) -> int:
    finite = torch.ones(len(pair[0]), dtype=torch.bool)
    for part in pair:
        if part.is_floating_point() and part.numel():
            rows = part.reshape(len(part), -1)
            finite &= rows.amin(1).isfinite() & rows.amax(1).isfinite()
    return int((~finite).sum())


def _check_finite(faulty: int, count: int, role: str) -> None:
    """Tell the holder, and nobody else, about records that clipping would silently zero."""
    if faulty:
        found = f"{faulty} of {count} {role} records hold a NaN or infinite value"
        remedy = "Fill missing values with a public constant"
        if faulty == count:
            raise DataError(f"{found}. {remedy}")
        outcome = "spoil the accuracy and loss" if role == "test" else "add nothing to the model"
        log.warning("%s, and %s. %s", found, outcome, remedy)


def _check_alike(holders: list[tuple[str, Pair]]) -> None:
    first_owner, first = holders[0]
    for owner, pair in holders[1:]:
        for part, ours, theirs in zip(_ROLES, pair, first, strict=True):
            if ours.shape[1:] != theirs.shape[1:] or ours.dtype != theirs.dtype:
                raise DataError(
                    f"the {part} of {owner} are {ours.dtype} of shape {tuple(ours.shape[1:])}, "
                    f"but those of {first_owner} are {theirs.dtype} of shape "
                    f"{tuple(theirs.shape[1:])}"
                )
