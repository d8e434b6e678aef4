"""A site's ledgers: one for each run, and a total that every release of every run must pass."""

import json
import logging
from pathlib import Path

import numpy as np

from fedstas_dp.config.data import DataConfig
from fedstas_dp.data.arrays import row_hashes
from fedstas_dp.data.identity import mix, numbered
from fedstas_dp.data.public import PublicData
from fedstas_dp.data.records import Records, offsets_of
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.files import write_whole
from fedstas_dp.flower.keys import site_name
from fedstas_dp.flower.row_rules import RowRules
from fedstas_dp.flower.wire import ExpectedReleases, RunTerms
from privacy import Budget, GaussianFilter, Ledger, Mechanism, RenyiFilter, Scope
from privacy.core import renyi
from privacy.core.costs import FIXED_ONE, Cost, PureCost, fixed_cost
from privacy.core.journal import sync_folder
from privacy.core.schema import MOST_SHARES

TOTAL, RUNS, UNPROTECTED = "total.jsonl", "runs", "unprotected.json"
SIMULATED = "released with repeatable noise"
log = logging.getLogger(__name__)


def total_ledger(
    folder: Path,
    budget: Budget,
    scope: Scope,
    repeatable_noise: bool,
    person: RowRules | None = None,
) -> Ledger:
    """Open the site's total. Its scope is the weakest that the site has ever accepted.

    `person` says which rows are one person's, where that is the unit.
    """
    path, runs = folder / TOTAL, list((folder / RUNS).glob("*.jsonl"))
    if not path.exists() and runs:
        raise RunError(f"{path} is missing, so starting would refund the spend. Restore it")
    old = Ledger.open(path) if path.exists() else None
    stored, counted = (scope, person) if old is None else (old.terms.scope, person_of(old))
    records = _records(repeatable_noise, counted)
    total = Ledger(budget, [site_name(folder)], path=path, records=records, scope=stored)
    if total.charges < sum(Ledger.open(run).charges for run in runs):
        raise RunError(f"{path} lacks charges that the site's runs have made. Restore it")
    weakest = stored if scope.implies(stored) else scope
    if total.charges and not stored.implies(weakest):
        raise ConfigError(f"{path} counts spend for {stored}, which says nothing about {scope}")
    if total.charges and counted != person:
        raise ConfigError(
            f"{path} counts spend for persons by {counted}, which says nothing about persons by "
            f"{person}. Restore those settings"
        )
    if (weakest, person) == (stored, counted):
        return total
    return _in_scope(total, path, weakest, _records(repeatable_noise, person))


def _records(repeatable_noise: bool, person: RowRules | None) -> str:
    rules = person.model_dump_json(exclude_none=True) if person else ""
    return SIMULATED * repeatable_noise + rules


def is_simulated(total: Ledger) -> bool:
    """Whether the site's noise is repeatable."""
    return total.terms.records.startswith(SIMULATED)


def person_of(total: Ledger) -> RowRules | None:
    """Which rows the total takes as one person's, where that is its unit."""
    rules = total.terms.records.removeprefix(SIMULATED)
    return RowRules.model_validate_json(rules) if rules else None


def _in_scope(total: Ledger, path: Path, scope: Scope, records: str) -> Ledger:
    """Replace the total by one with the same gate and charges, in a scope where they hold too."""
    (draft := path.with_suffix(".part")).unlink(missing_ok=True)
    terms = total.terms
    moved = Ledger(terms.budget, terms.clients, path=draft, records=records, scope=scope)
    if total.gate:
        moved.freeze(total.gate.model_copy(update={"shares": MOST_SHARES}))
        moved.charge_together(total.history())
    draft.replace(path)
    sync_folder(path.parent)
    return Ledger.open(path)


def total_filter(
    expected: ExpectedReleases, terms: RunTerms, kind: str, budget: Budget
) -> RenyiFilter | GaussianFilter:
    """The filter of this kind, or of either, that affords the most runs like the site's first."""
    costs: list[Cost] = [planned.cost() for planned in expected.releases]
    costs += [PureCost(epsilon=terms.size_epsilon)] if terms.size_epsilon else []
    fitted: dict[str, RenyiFilter | GaussianFilter] = {
        "filter": RenyiFilter.fit(budget, np.sum([renyi.curve(cost) for cost in costs], axis=0)),
        "gaussian": GaussianFilter.fit(budget),
    }
    cheapest = min(fitted.values(), key=lambda gate: sum(map(gate.measure, costs)) / gate.limit)
    return fitted.get(kind, cheapest).model_copy(update={"shares": MOST_SHARES})


def affords(total: Ledger, *mechanisms: Mechanism) -> bool:
    """Whether the total's filter can pay for all of these, one after another."""
    gate = total.gate
    assert isinstance(gate, RenyiFilter | GaussianFilter)
    if not all(total.can_pay(0, mechanism) for mechanism in mechanisms):
        return False
    price = sum(fixed_cost(gate.measure(mechanism.cost)) for mechanism in mechanisms)
    return bool(price / FIXED_ONE <= total.filter_balances(0)[0])


class _RunLedger(Ledger):
    """Its `records` hold the run's terms, and so say nothing of the total's."""

    def _is_for(self, records: str) -> bool:
        return True


def run_ledger(folder: Path, terms: RunTerms, total: Ledger) -> Ledger:
    """The site's account for one run. It opens again only under the same terms."""
    (folder / RUNS).mkdir(mode=0o700, exist_ok=True)
    path, records = folder / RUNS / f"{terms.run}.jsonl", terms.model_dump_json()
    if path.exists() and run_terms(stored := Ledger.open(path)) == terms:
        records = stored.terms.records  # Version 1 wrote the same terms with fewer fields.
    return _RunLedger(
        terms.budget,
        [total.name(0)],
        pure_epsilon=terms.size_epsilon,
        path=path,
        total=total,  # type: ignore[arg-type]
        records=records,
        scope=terms.scope,
    )


def run_rows(folder: Path, terms: RunTerms, ledger: Ledger, records: Records) -> Records:
    """Only the rows that the site held at its first release in this run, each in the same part.

    Its file may have changed since. Another site may then have paid for a row that is new here,
    and a row that is newly held out may have been trained on. Several rows can share an identity,
    such as their person's, so a row is known by its content too.
    """
    if records.identities is None:  # A public benchmark: see `pin_share`.
        return records
    keys = records.identities
    held = np.zeros(len(keys), bool) if records.held_out is None else records.held_out
    for part in (row_hashes(records.inputs.numpy()), row_hashes(records.targets.numpy()), held):
        keys = mix(keys, part)
    keys, path = numbered(keys, keys), folder / RUNS / f"{terms.run}.rows"
    if not (path.exists() and ledger.charges):
        write_whole(path, keys.astype("<u8").tobytes(), 0o600)
        sync_folder(path.parent)
    if (known := np.isin(keys, np.fromfile(path, "<u8"))).all():
        return records
    log.warning(
        "%d of %d rows are new or changed since this site's first release in run %s, and are left "
        "out of that run. To use them, restore the data and its settings, or start a new run",
        *((~known).sum(), len(known), terms.run),
    )
    rows = np.flatnonzero(known)
    persons = None if records.persons is None else np.unique(np.searchsorted(rows, records.persons))
    pair = records.inputs[rows], records.targets[rows]
    return Records(*pair, offsets_of([len(rows)]), persons, records.identities[rows], held[rows])


def unprotected(folder: Path) -> list[str]:
    """All that the site's settings have ever taken as public, in the words of a report."""
    path = folder / UNPROTECTED
    return json.loads(path.read_bytes()) if path.exists() else []


def note_unprotected(folder: Path, config: DataConfig, public: PublicData) -> None:
    """Add to `unprotected`. A later start with other settings does not protect those rows again."""
    notes = [*unprotected(folder), *public.unprotected]
    if config.public_fraction or config.validation_fraction:
        notes.append(f"The rows that data.seed = {config.seed or 0} takes as public.")
    write_whole(folder / UNPROTECTED, json.dumps([*dict.fromkeys(notes)]).encode(), 0o600)
    sync_folder(folder)


def run_terms(ledger: Ledger) -> RunTerms:
    """The terms under which the site joined the run of this ledger."""
    return RunTerms.model_validate_json(ledger.terms.records)
