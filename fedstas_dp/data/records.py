"""The private records that a run trains on, and how a user's own tensors become them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from fedstas_dp.config.data import DataConfig, Task, Unit
from fedstas_dp.data.lazy import Columns, LazyRecords, as_tensor, form, listed, scanned
from fedstas_dp.data.person_ids import numbered_persons
from fedstas_dp.data.public import PublicData
from fedstas_dp.errors import DataError
from privacy.subsets import repeats

if TYPE_CHECKING:
    from fedstas_dp.data.placement import Placement

Pair = tuple[Tensor, Tensor]
Gathered = tuple[tuple[Any, Any], Any, list[int], list[Any]]
"""All clients' inputs and targets, the test set, each client's size, and the person ids of
each client and then of the test set."""
_TEST = "the test set"
_AS_GIVEN = (
    "The caller's records are taken as given, and their shape, types and column names are public. "
    "The guarantee does not cover preparation that looked at other records, such as padding to "
    "the longest, one-hot columns for the values seen, scaling by the mean, mixing records, or "
    "splitting one data set by position into clients and a test set."
)
_ALL_EMPTY = "every client is empty, so the shape of a record is unknown"
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Records:
    """Every client's rows. All of it is private.

    Client k holds the rows `offsets[k]:offsets[k + 1]`. Where the unit is a person, each person's
    rows at a client are consecutive, and `persons` holds the row offsets of those runs. It goes
    from 0 to the number of rows, and includes every client's offset. `identities` and `held_out`
    have a value for each row: see `holdout.py`. One `LazyRecords` may stand for both `inputs` and
    `targets`.
    """

    inputs: Tensor
    targets: Tensor
    offsets: np.ndarray
    persons: np.ndarray | None = None
    identities: np.ndarray | None = None
    held_out: np.ndarray | None = None

    def digest(self) -> str:
        """A hash of the contents, for private state only: it identifies the data."""
        state = hashlib.sha256()
        for array in (*self._contents(), self.offsets, self.persons):
            if array is not None:
                state.update(f"{array.dtype}{array.shape}".encode())
                state.update(array.ravel().data)
        return state.hexdigest()

    def _contents(self) -> tuple[np.ndarray, ...]:
        if isinstance(self.inputs, LazyRecords):
            return (self.inputs.hashes,)
        return self.inputs.numpy(), self.targets.numpy()

    def in_memory(self) -> "Records":
        """The records as two tensors."""
        if not isinstance(self.inputs, LazyRecords):
            return self
        inputs, targets = self.inputs.tensors()
        return replace(self, inputs=inputs, targets=targets)


@dataclass(frozen=True, eq=False)
class FederatedData:
    """A federation's private records and the public facts about them.

    `placement` is set for a user's files, and is used only by a shared ledger. `unit` and `source`
    are what `load` was given, and a run is checked against them.
    """

    records: Records
    public: PublicData
    placement: "Placement | None" = None
    sites_per_person: int = 1
    unit: Unit | None = None
    source: DataConfig | None = None

    def check_unit(self, unit: Unit, sites_per_person: int) -> None:
        """Refuse data that was arranged for another unit, whose bound it would not keep."""
        if (
            (unit == "person") != (self.records.persons is not None)
            or (unit == "person" and self.sites_per_person > sites_per_person)
            or self.unit not in (None, unit)
        ):
            raise DataError(
                f"this data was not arranged for unit = {unit!r}. Give `load` or `from_clients` "
                "the same unit and sites_per_person as the run"
            )


def evaluation_digest(public: PublicData) -> str:
    """A hash of the evaluation data, or "" if there is none."""
    return Records(*public.test, offsets_of([])).digest() if public.test else ""


def numbered_clients(count: int) -> tuple[str, ...]:
    """Names that sort in the order of their numbers."""
    width = len(str(count - 1))
    return tuple(f"client-{k:0{width}d}" for k in range(count))


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate(([0], np.cumsum(sizes))).astype(np.int64)


def arrange(
    owners: np.ndarray, clients: int, persons: np.ndarray | None = None, sites_per_person: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The rows to keep, in the order of `Records`, and its `offsets` and `persons`.

    `owners` and `persons` number each row's client and person. A person who is at more than
    `sites_per_person` clients stays at those that hold most of their rows. That choice reads no
    other person's rows, so removing a person moves nobody else.
    """
    if persons is None:
        offsets = offsets_of(np.bincount(owners, minlength=clients))
        return np.argsort(owners, kind="stable"), offsets, None
    # A run is one person's rows at one client.
    runs, first, run_of, lengths = np.unique(
        persons * clients + owners, return_index=True, return_inverse=True, return_counts=True
    )
    person = runs // clients
    kept = np.empty(len(runs), bool)
    rank = np.arange(len(runs)) - np.searchsorted(person, person)
    kept[np.lexsort((-lengths, person))] = rank < sites_per_person
    if not kept.all():
        log.warning(
            "%d persons are at more clients than sites_per_person = %d allows. They stay where "
            "they have most rows, and their other %d rows are left out",
            len(np.unique(person[~kept])),
            sites_per_person,
            lengths[~kept].sum(),
        )
    rows = np.flatnonzero(kept[run_of])
    rows = rows[np.lexsort((first[run_of[rows]], owners[rows]))]
    starts = np.flatnonzero(np.diff(run_of[rows], prepend=-1))
    offsets = offsets_of(np.bincount(owners[rows], minlength=clients))
    return rows, offsets, np.append(starts, len(rows))


def from_clients(
    clients: Sequence[Any] | Mapping[Any, Any],
    test: Any = None,
    *,
    unit: Unit = "record",
    sites_per_person: int = 1,
) -> FederatedData:
    """Gather your own data for a run.

    Integer targets are class indices, and floating ones mean regression. The number of classes
    is left open, since private targets may not decide it.

    Args:
        clients: Each client's `(inputs, targets)`, `(inputs, targets, person_ids)` or `Dataset`
            of such items, in a list or by name. Named clients are sorted by name. Inputs may be
            data frames, whose columns are matched by name and put in the first client's order.
            They may also be a dictionary or tuple of arrays, or a list of sequences of any
            lengths. A Dataset is read whenever one of its records is drawn.
        test: Evaluation data in the same form. It is taken as public.
        unit: What the guarantee protects. "person" needs `person_ids` at every client.
        sites_per_person: The most clients at which one person's rows are kept.
    """
    if isinstance(clients, Mapping):
        keys = sorted(clients, key=str)
        names, sources = tuple(map(str, keys)), [clients[key] for key in keys]
    elif isinstance(clients, Dataset | DataLoader | Tensor | np.ndarray) or hasattr(
        clients, "columns"
    ):
        raise DataError("clients must be a list or a dict with one entry for each client")
    else:
        sources = list(clients)
        names = numbered_clients(len(sources))
    if not names or len(set(names)) < len(names):
        raise DataError("there must be at least one client, and their names must differ")

    owners = [f"client {name!r}" for name in names]
    parts = [_parts(source, owner) for source, owner in zip(sources, owners, strict=True)]
    _check_once(sources, test, unit)
    given = dict(zip(owners, parts, strict=True))
    given |= {} if test is None else {_TEST: _parts(test, _TEST)}
    gather = _lazily if any(map(_is_lazy, given.values())) else _as_tensors
    (inputs, targets), held, sizes, (*ids, public_ids) = gather(given, owners)
    if unit == "person":
        persons, identities = numbered_persons(ids, sizes, owners, public_ids)
        holders = np.repeat(np.arange(len(names)), sizes)
        rows, offsets, runs = arrange(holders, len(names), persons, sites_per_person)
        records = Records(inputs[rows], targets[rows], offsets, runs, identities[persons[rows]])
    else:
        records = Records(inputs, targets, offsets_of(sizes))
    shape = inputs.shape[1:]
    if isinstance(inputs, LazyRecords):
        shape, targets = (), inputs.like[1]  # Their lengths may be private.
    task: Task = "regression" if targets.is_floating_point() else "classification"
    unprotected = (_AS_GIVEN, *["The evaluation data is taken as public."] * bool(held))
    frames = (p[0] for p in given.values() if not _is_lazy(p) and p and hasattr(p[0], "columns"))
    columns = next((getattr(each, "column_names", each.columns) for each in frames), ())
    facts = names, tuple(shape), None, task, held, None, unprotected
    public = PublicData(*facts, columns=tuple(map(str, columns)))
    return FederatedData(records, public, sites_per_person=sites_per_person)


def _as_tensors(given: dict[str, Any], owners: list[str]) -> Gathered:
    converted = _as_pairs(given)
    pairs, held = [converted.get(owner) for owner in owners], converted.get(_TEST)
    shaped = [(owner, pair) for owner, pair in zip(owners, pairs, strict=True) if pair]
    if _TEST in given:
        if held is None or not len(held[0]):
            raise DataError("the test set is empty")
        shaped.append((_TEST, held))
    # An empty list has no shape or type of its own, so only rows are compared.
    compared = [item for item in shaped if len(item[1][0])] or shaped[:1]
    if not compared:
        raise DataError(_ALL_EMPTY)
    _check_alike(compared)

    inputs, targets = compared[0][1]
    filled = [pair for pair in pairs if pair and len(pair[0])] or [(inputs[:0], targets[:0])]
    inputs, targets = (torch.cat(part).contiguous() for part in zip(*filled, strict=True))
    if (missing := targets.isnan()).any() and not (targets[~missing] % 1).any():
        raise DataError(
            "the targets are whole numbers with some missing. One missing label turns classes into "
            "floats, and so the task into regression. Leave out the records that have no target"
        )
    _check_finite(_not_finite((inputs, targets)), len(inputs), "training")
    if held:
        _check_finite(_not_finite(held), len(held[0]), "test")
    sizes = [len(pair[0]) if pair else 0 for pair in pairs]
    return (
        (inputs, targets),
        held,
        sizes,
        [_ids(given.get(owner, ())) for owner in (*owners, _TEST)],
    )


def _lazily(given: dict[str, Any], owners: list[str]) -> Gathered:
    sources = {owner: _source(part, owner) for owner, part in given.items()}
    test, held = sources.pop(_TEST, None), None
    public_ids: list[Any] = [()]
    if not any(sizes := list(map(len, sources.values()))):
        raise DataError(_ALL_EMPTY)
    records, ids, faulty = scanned(sources)
    _check_finite(faulty, len(records), "training")
    if test is not None:
        if not len(test):
            raise DataError("the test set is empty")
        public, public_ids, faulty = scanned({_TEST: test}, private=False)
        if form(public.like, 1) != form(records.like, 1):
            raise DataError("the test set's records differ in form from the clients'")
        _check_finite(faulty, len(public), "test")
        held = public, public
    found = zip((*owners, _TEST), ids + public_ids, strict=True)
    ids = [own or _ids(given.get(owner, ())) for owner, own in found]
    return (records, records), held, sizes, ids


def _parts(source: Any, owner: str) -> Any:
    """One holder's Dataset, its inputs, targets and any person ids, or nothing if it is empty."""
    if isinstance(source, DataLoader):
        raise DataError(
            f"{owner} is a DataLoader. Pass its dataset, since a run draws its own batches"
        )
    if isinstance(source, IterableDataset):  # It cannot be read by position.
        return Subset(items := listed(source, owner, owner != _TEST), range(len(items)))  # type: ignore[arg-type]
    if isinstance(source, Dataset):
        tensors = _stored_tensors(source)
        return tensors if len(tensors) in (2, 3) else source
    if not isinstance(source, tuple | list) or len(source) not in (0, 2, 3):
        raise DataError(
            f"{owner} must be an (inputs, targets) pair, an (inputs, targets, person_ids) triple "
            "or a torch Dataset"
        )
    return source


def _stored_tensors(dataset: Dataset[Any]) -> Sequence[Tensor]:
    """The tensors of a Dataset that does nothing but index them."""
    if type(dataset) is Subset:
        rows = torch.as_tensor(dataset.indices, dtype=torch.long)
        return [tensor[rows] for tensor in _stored_tensors(dataset.dataset)]
    return dataset.tensors if type(dataset) is TensorDataset else ()


def _is_lazy(part: Any) -> bool:
    """Whether records of this type may differ in length. Their actual lengths are private."""
    if isinstance(part, Dataset) or not part:
        return isinstance(part, Dataset)
    if hasattr(part[0], "columns"):
        return False
    return isinstance(part[0], Mapping) or _is_tuple(*part[:2]) or any(map(_is_ragged, part[:2]))


def _is_tuple(inputs: Any, targets: Any) -> bool:
    """Whether the inputs are several arrays. `zip(*records)` gives two tuples, of records."""
    if not isinstance(inputs, tuple) or isinstance(targets, tuple) or not inputs:
        return False
    return all(isinstance(part, Sized) and len(part) == len(targets) for part in inputs)


def _is_ragged(values: Any) -> bool:
    """Whether this is a list of arrays or of lists of ids. Lists that hold floats are a table."""
    if not isinstance(values, list) or not values:
        return False
    if isinstance(values[0], list):
        whole = {isinstance(row, list) and set(map(type, row)) <= {int} for row in values}
        if len(whole) > 1:  # Otherwise one record could decide how all the others are read.
            raise DataError(
                "a list has rows of whole numbers, which are read as ids, and rows with floats. "
                "Pass an array of the type that you mean"
            )
        return whole.pop()
    return getattr(values[0], "ndim", 0) > 0


def _source(part: Any, owner: str) -> Any:
    if isinstance(part, Dataset):
        return part
    inputs, targets = part[:2] or ([], [])
    if isinstance(inputs, tuple) and not _is_tuple(inputs, targets):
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
    several = isinstance(inputs, tuple)
    return Columns(tuple(map(column, inputs)) if several else column(inputs), column(targets))


def _ids(part: Any) -> Any:
    return part[2] if not isinstance(part, Dataset) and len(part) == 3 else ()


def _check_once(sources: list[Any], test: Any, unit: Unit) -> None:
    """Refuse a record that would count as several units, or be public as well."""
    private, public = ([d for d in each if isinstance(d, Dataset)] for each in (sources, [test]))
    again = repeats(private)
    within_units = sum(repeats([data]) for data in private) if unit == "client" else 0
    if unit != "person" and again > within_units:
        raise DataError(
            "the clients' Datasets hold a record more than once, so its guarantee would not hold. "
            "Give each index to one client, once. To oversample a class, weight its loss"
        )
    if public and repeats(private + public) > again + repeats(public):
        raise DataError(
            "some records are both at a client and in the test set, which is public, so their "
            "guarantee would not hold. Give the test set other indices"
        )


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
    if isinstance(targets, list) and {int, float} <= set(map(type, targets)):
        # Otherwise one private target would turn classification into regression.
        raise DataError(f"the targets of {owner} mix integers (classes) with floats (regression)")
    inputs, targets = as_tensor(inputs, owner), as_tensor(targets, owner)
    if not inputs.ndim or not targets.ndim or len(inputs) != len(targets):
        raise DataError(
            f"{owner} needs one target for each input, but has inputs of shape "
            f"{tuple(inputs.shape)} and targets of shape {tuple(targets.shape)}"
        )
    if inputs.is_floating_point() or inputs.dtype == torch.bool:
        inputs = inputs.float()
    return inputs, targets.float() if targets.is_floating_point() else targets.long()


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
        for part, ours, theirs in zip(("inputs", "targets"), pair, first, strict=True):
            if ours.shape[1:] != theirs.shape[1:] or ours.dtype != theirs.dtype:
                raise DataError(
                    f"the {part} of {owner} are {ours.dtype} of shape {tuple(ours.shape[1:])}, "
                    f"but those of {first_owner} are {theirs.dtype} of shape "
                    f"{tuple(theirs.shape[1:])}"
                )
