"""The rows that clients keep back from training, to evaluate the final model on."""

from dataclasses import replace

import numpy as np

from fedstas_dp.data.arrays import row_hashes
from fedstas_dp.data.identity import mix, numbered, uniform
from fedstas_dp.data.lazy import LazyRecords
from fedstas_dp.data.records import Records, offsets_of


def held_out(records: Records, fraction: float, seed: int | None) -> Records:
    """The records, with each unit marked as held out with this probability, by its own identity.

    Rows that came with no identity are known by their content and their number among the exact
    copies at the same client, and such persons by their first row. A Dataset's equal items stay
    together. Call this before any features are computed from the rows.
    """
    if not fraction:
        return records
    if (identities := records.identities) is None:
        if isinstance(records.inputs, LazyRecords):
            contents, labels = records.inputs.hashes.T
        else:
            contents, labels = (row_hashes(t.numpy()) for t in (records.inputs, records.targets))
        # A random transform can make different records look like copies.
        drawn = isinstance(records.inputs, LazyRecords) and not records.inputs.in_memory
        copies = None if drawn else mix(mix(contents, labels), _owners(records))
        identities = numbered(contents, copies) if records.persons is None else contents
    if (persons := records.persons) is not None:
        identities = np.repeat(identities[persons[:-1]], np.diff(persons))
    return replace(records, held_out=uniform(identities, seed or 0, "holdout") < fraction)


def separated(records: Records) -> Records:
    """Records for twice the clients: each one's training rows, then each one's held-out rows."""
    clients, persons = len(records.offsets) - 1, records.persons
    if records.held_out is None:
        return replace(records, offsets=np.pad(records.offsets, (0, clients), "edge"))
    owners = _owners(records) + clients * records.held_out
    order = np.argsort(owners, kind="stable")
    if persons is not None:
        persons = np.append(np.flatnonzero(np.isin(order, persons)), len(order))
    offsets = offsets_of(np.bincount(owners, minlength=2 * clients))
    return Records(records.inputs[order], records.targets[order], offsets, persons)


def _owners(records: Records) -> np.ndarray:
    return np.repeat(np.arange(len(records.offsets) - 1), np.diff(records.offsets))
