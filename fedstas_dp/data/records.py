"""The private records that a run trains on, and how a user's own tensors become them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fedstas_dp.config.data import DataConfig, Task, Unit
from fedstas_dp.data.forms import column_names, gathered
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.person_ids import check_names, check_unused, numbered_persons
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.repeats import check_once
from fedstas_dp.errors import DataError

if TYPE_CHECKING:
    from fedstas_dp.data.placement import Placement

_AS_GIVEN = (
    "The caller's records are taken as given, and their shape, types and column names are public. "
    "The guarantee does not cover preparation that looked at other records, such as padding to "
    "the longest, one-hot columns for the values seen, scaling by the mean, mixing records, or "
    "splitting one data set by position into clients and a test set."
)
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
    owners: np.ndarray,
    clients: int,
    persons: np.ndarray | None = None,
    sites_per_person: int | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The rows to keep, in the order of `Records`, and its `offsets` and `persons`.

    `owners` and `persons` number each row's client and person. A person who is at more than
    `sites_per_person` clients stays at those that hold most of their rows. That choice reads no
    other person's rows, so removing a person moves nobody else. A limit that is not stated is 1,
    and may not cost a tenth of all rows, or half of a client's.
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
    kept[np.lexsort((-lengths, person))] = rank < (sites_per_person or 1)
    lost = np.bincount(owners[~kept[run_of]], minlength=clients)
    halved = (lost >= 20) & (2 * lost > np.bincount(owners, minlength=clients))
    if sites_per_person is None and (halved.any() or lost.sum() >= max(20, len(owners) / 10)):
        raise DataError(
            f"{len(np.unique(person[~kept])):,} person ids are at several clients, so "
            f"{lost.sum():,} of {len(owners):,} rows would be left out. If each client numbers its "
            "own persons, make the ids differ, as by putting the client's name before each. If "
            "they are the same persons, set sites_per_person to the most clients that one is at, "
            "or to 1 to leave those rows out"
        )
    if not kept.all():
        log.warning(
            "%d persons are at more clients than sites_per_person = %d allows. They stay where "
            "they have most rows, and their other %d rows are left out",
            len(np.unique(person[~kept])),
            sites_per_person or 1,
            lost.sum(),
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
    unit: Unit | None = None,
    sites_per_person: int | None = None,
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
        unit: What the guarantee protects. "person" needs `person_ids` at every client. If unset
            it is "record", and person ids are refused. Under another stated unit they are ignored.
        sites_per_person: The most clients at which one person's rows are kept. If unset it is 1,
            and data that would lose many rows is refused.
    """
    keys, given = _named(clients)
    names, owners = tuple(map(str, keys)), list(given)
    inputs, targets, held, sizes, (*ids, public_ids), _ = found = gathered(given, test)
    if unit is None:
        check_unused(ids, owners)
    holders = np.repeat(np.arange(len(names)), sizes)
    if unit == "person":
        persons, identities, person_keys = numbered_persons(ids, sizes, owners, public_ids)
        if isinstance(clients, Mapping):
            check_names(keys, ids)
        if isinstance(inputs, LazyRecords):
            inputs = targets = replace(inputs, persons=person_keys[persons])
        rows, offsets, runs = arrange(holders, len(names), persons, sites_per_person)
        records = Records(inputs[rows], targets[rows], offsets, runs, identities[persons[rows]])
        units = persons
    else:
        records = Records(inputs, targets, offsets_of(sizes))
        units = holders if unit == "client" else np.arange(len(holders))
    check_once(given, test, found._replace(inputs=inputs), unit or "record", units)
    shape = inputs.shape[1:]
    if isinstance(inputs, LazyRecords):
        shape, targets = (), inputs.like[1]  # Their lengths may be private.
    task: Task = "regression" if targets.is_floating_point() else "classification"
    unprotected = (_AS_GIVEN, *["The evaluation data is taken as public."] * bool(held))
    facts = names, tuple(shape), None, task, held, None, unprotected
    public = PublicData(*facts, columns=column_names([*given.values(), test]))
    checked = None if unit == "record" else unit  # What passes for records passes for clients too.
    return FederatedData(records, public, None, sites_per_person or 1, checked)


def clients_digest(clients: Sequence[Any] | Mapping[Any, Any]) -> str:
    """A hash of the records as they are given, whatever unit a run will protect."""
    found = gathered(_named(clients)[1], None)
    return Records(found.inputs, found.targets, offsets_of(found.sizes)).digest()


def _named(clients: Any) -> tuple[list[Any], dict[str, Any]]:
    """The clients' names in order, and their data by what an error calls each."""
    if isinstance(clients, Mapping):
        keys = sorted(clients, key=str)
        sources = [clients[key] for key in keys]
    elif isinstance(clients, Dataset | DataLoader | Tensor | np.ndarray) or hasattr(
        clients, "columns"
    ):
        raise DataError("clients must be a list or a dict with one entry for each client")
    else:
        sources = list(clients)
        keys = list(numbered_clients(len(sources)))
    given = {f"client {str(key)!r}": source for key, source in zip(keys, sources, strict=True)}
    if not keys or len(given) < len(keys):
        raise DataError("there must be at least one client, and their names must differ")
    return keys, given
