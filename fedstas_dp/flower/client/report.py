"""A site's own report, and the check of a server's report against it."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedstas_dp.config.base import Settings
from fedstas_dp.data.table_file import column_key
from fedstas_dp.errors import RunError
from fedstas_dp.flower.client.accounts import (
    RUNS,
    TOTAL,
    is_simulated,
    person_of,
    run_terms,
    unprotected,
)
from fedstas_dp.flower.keys import site_name
from fedstas_dp.flower.row_rules import PERSON, RowRules
from fedstas_dp.flower.wire import RUN_KEY, RunTerms
from privacy import Budget, Charge, Gate, Ledger, Report, Scope
from privacy.report.promise import OTHER_RUNS, Promise

_UNCHARGED = "any use of these records that is not charged to this site's folder"
_ELSEWHERE = "what other sites release about the same person, under their own budgets: it adds up"


class RunAccount(Settings):
    """What a site released in one run."""

    terms: RunTerms
    gate: Gate | None
    spend: float
    charges: tuple[Charge, ...]


class SiteReport(Settings):
    """Safe to share with the servers of its runs: it holds settings and released values only."""

    format: Literal["fedstas-dp-site-report"] = "fedstas-dp-site-report"
    version: Literal[2] = 2
    site: str
    guarantee: Budget | None = Field(description="over all runs; null if the noise is repeatable")
    promise: Promise
    person: RowRules | None = Field(default=None, description="which rows are one person's")
    budget: Budget
    gate: Gate | None
    spend: float = Field(description="epsilon so far, which is bookkeeping and not a guarantee")
    runs: tuple[RunAccount, ...]


def site_report(folder: Path) -> SiteReport:
    """The site's ledgers as one document. The site may be running."""
    name = site_name(folder)
    if not (folder / TOTAL).exists():
        raise RunError(f"{folder} holds no ledger: the site has never been started")
    runs = [
        RunAccount(
            terms=run_terms(ledger),
            gate=ledger.gate,
            spend=ledger.spend(),
            charges=tuple(ledger.history()),
        )
        for ledger in map(Ledger.open, sorted((folder / RUNS).glob("*.jsonl")))
    ]
    total = Ledger.open(folder / TOTAL)
    return SiteReport(
        site=name,
        guarantee=None if is_simulated(total) else total.terms.budget,
        promise=_promise(total.terms.scope, unprotected(folder)),
        person=person_of(total),
        budget=total.terms.budget,
        gate=total.gate,
        spend=total.spend(),
        runs=tuple(runs),
    )


def _promise(scope: Scope, given_up: list[str]) -> Promise:
    """A site knows no other site's budget, so it speaks only for the rows that it holds."""
    promise = Promise.of(scope, federated=True)
    outside = [_UNCHARGED if each == OTHER_RUNS else each for each in promise.outside]
    own = {
        "neighbours": f"data sets that differ by adding or removing {protected(promise)}",
        "sites_per_person": 1,
        "outside": (*outside, *given_up, *[_ELSEWHERE] * (scope.unit == "person")),
    }
    return promise.model_copy(update=own)


def protected(promise: Promise) -> str:
    """What a site's own guarantee covers."""
    rows = {"record": "one record", "person": "one person's rows", "client": "all the rows"}
    return f"{rows[promise.unit]} at this site{promise.assumes * (promise.unit == 'record')}"


class Comparison(Settings):
    """A server's report beside one site's ledger. It agrees if there are no faults."""

    faults: tuple[str, ...]
    unanswered: int = 0
    """Charges in the report that the site never made. They overstate its spend, which is safe."""


def compare(site: SiteReport, report: Report) -> Comparison:
    """Check that the report shows all that this site released, under the terms that it was told."""
    run = next((run for run in site.runs if run.terms.run == report.settings.get(RUN_KEY)), None)
    if run is None:
        return Comparison(faults=("this site has no ledger for the report's run",))
    if site.site not in report.clients or len(report.spends) != len(report.clients):
        return Comparison(faults=(f"the report gives no spend for {site.site!r}",))
    position, terms = report.clients.index(site.site), run.terms
    stated = {
        "budget": (report.budget, terms.budget),
        "guarantee": (report.guarantee, None if terms.repeatable_noise else terms.budget),
        "share for size reports": (report.size_epsilon, terms.size_epsilon),
        "unit or trust model": (
            Scope(**report.promise.model_dump(include={*Scope.model_fields})),
            terms.scope,
        ),
        "definition of a person": (site.person and _person(report), site.person),
        "kind of run": (report.promise.federated or bool(report.migrated_from), True),
        "gate": (report.gate, run.gate or report.gate),
    }
    faults = [f"the report states another {what}" for what, (a, b) in stated.items() if a != b]

    listed = [charge for charge in report.charges if position in charge.clients]
    theirs, ours = (Counter(map(_release, charges)) for charges in (listed, run.charges))
    if omitted := (ours - theirs).total():
        faults.append(f"the report leaves out {omitted} of the site's {ours.total()} charges")
    if _sizes(listed, position) - _sizes(list(run.charges), 0):
        faults.append("the report holds a size that the site never sent")
    # With no gate yet, a site's ledger bounds its size reports more loosely than the server's.
    if run.gate and report.spends[position] < run.spend * (1 - 1e-9):
        faults.append(f"the report's spend is {report.spends[position]:g}, not {run.spend:g}")
    return Comparison(faults=tuple(faults), unanswered=(theirs - ours).total())


def _person(report: Report) -> RowRules:
    stated: dict[str, Any] = {name: report.settings.get(f"data.{name}") for name in PERSON}
    stated["person_column"] = column_key(str(stated["person_column"] or ""))
    return RowRules().model_copy(update=stated)


def _release(charge: Charge) -> tuple[object, ...]:
    """A remembered size reaches the server in whichever round its first copy is not lost."""
    remembered = charge.mechanism.kind == "geometric"
    return charge.channel, charge.mechanism, None if remembered else charge.round


def _sizes(charges: list[Charge], position: int) -> Counter[tuple[object, ...]]:
    return Counter(
        (*_release(charge), int(value))
        for charge in charges
        if charge.released is not None
        for client, value in zip(charge.clients, charge.released, strict=False)
        if client == position
    )
