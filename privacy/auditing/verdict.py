"""The audit as a whole: read the report, check it and its files, and give a verdict."""

import gc
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey

from privacy.auditing.claims import check_claims
from privacy.auditing.cross_check import cross_check
from privacy.auditing.files import MODEL, check_files, stated_guarantee
from privacy.auditing.history import History
from privacy.auditing.parameters import check_parameters
from privacy.auditing.reading import InvalidReport, parse, read_bytes
from privacy.auditing.replay import Replay, check_spends
from privacy.auditing.result import Audit, Figures, Finding, Outcome
from privacy.auditing.signatures import SIGNATURES, signature_faults
from privacy.auditing.timeline import check_timeline
from privacy.report import MAX_DELTA, Report
from privacy.report.migration import leaks

Source = Report | str | os.PathLike[str]
Keys = Mapping[str, EllipticCurvePublicKey]

_MOST_FINDINGS = 50


def audit(
    report: Source,
    *,
    max_epsilon: float | None = None,
    max_delta: float | None = None,
    keys: Keys | None = None,
) -> Audit:
    """Check that a report's guarantee follows from its parameters, trusting no stored total.

    Args:
        report: A `Report`, a run's folder, or the path of a `report.json`. In a folder, every
            result file must be present and match the report. For the path of a report, those
            that lie beside it must match.
        max_epsilon: A policy: a guarantee with a larger epsilon does not hold.
        max_delta: The same for delta. It defaults to 0.001 if `max_epsilon` is given.
        keys: The public key of each site of a federation, by name. All must have signed.

    Raises:
        UnreadableReport: The file is not a report in a known format version, or is too large.
    """
    return read_and_audit(report, max_epsilon, max_delta, keys)[1]


def read_and_audit(
    source: Source,
    max_epsilon: float | None = None,
    max_delta: float | None = None,
    keys: Keys | None = None,
) -> tuple[Report | None, Audit]:
    """The report, if its values are valid and its entries fit together, and the verdict."""
    if max_epsilon is not None and not 0 < max_epsilon < math.inf:
        raise ValueError(f"max_epsilon must be a positive number, not {max_epsilon}")
    if max_delta is not None and not 0 < max_delta < 1:
        raise ValueError(f"max_delta must lie between 0 and 1, not {max_delta}")
    limits = {"epsilon": max_epsilon, "delta": max_delta or (max_epsilon and MAX_DELTA)}
    path, is_folder = None, False
    content: bytearray | str
    if isinstance(source, Report):
        if keys is not None:
            raise ValueError("signatures lie beside a report, so `keys` needs the report's path")
        content = source.model_dump_json(warnings=False)  # A copy may never have been validated.
    else:
        is_folder = (source := Path(source).expanduser()).is_dir()
        content = read_bytes(path := Path(source, "report.json") if is_folder else Path(source))
    with _no_collection():
        try:
            report = parse(content)
        except InvalidReport as error:
            return None, Audit(findings=tuple(error.findings))
        del content
        history = History(report)
        if faults := list(history.broken_references()):
            return None, Audit(findings=tuple(faults[:_MOST_FINDINGS]))
        faults, figures = _examine(history)

    unbound = bool(path and report.migrated_from and path.with_name(MODEL).is_file())
    if path:
        faults += check_files(report, path.parent, required=is_folder)
        if unbound and stated_guarantee(path.with_name(MODEL)):
            faults.append(Finding(field="files", explanation=f"{MODEL!r} is from a later run"))
        for text in signature_faults(path, report, keys) if keys is not None else ():
            faults.append(Finding(field="signatures", explanation=text))
    outcome, findings = _outcome(report, faults, limits)
    checked, not_checked = ([], []) if faults else _extent(report, path, figures, keys)
    confirmed = outcome in ("holds", "over the limit")
    return report, Audit(
        outcome=outcome,
        holds=outcome == "holds",
        arithmetic_holds=not faults,
        findings=tuple(findings[:_MOST_FINDINGS]),
        guarantee=report.guarantee if confirmed else None,
        observers=report.observers if confirmed else (),
        figures=figures,
        checked=tuple(checked),
        not_checked=tuple(not_checked),
        unbound_model=unbound,
        **{
            k: getattr(report, k) for k in ("promise", "masks", "budget", "covers", "not_protected")
        },
    )


def _examine(history: History) -> tuple[list[Finding], Figures]:
    report, gate = history.report, history.report.gate
    gate_epsilon = gate.epsilon(report.budget.delta) if gate else 0.0
    replay = Replay(history)
    final, largest = replay.spends()
    findings = [
        *check_claims(report, gate_epsilon),
        *check_parameters(history, replay),
        *check_timeline(history),
        *replay.check_gate(),
        *check_spends(history, final, largest),
    ]
    second, findings = (None, findings) if findings else cross_check(history)
    return findings, Figures(
        clients=len(report.clients),
        rounds=len(report.rounds),
        charges=len(history.paid.clients),
        lost_charges=int(history.lost[history.paid.entries].sum()),
        size_epsilon=report.size_epsilon,
        gate=gate.kind if gate else None,
        gate_epsilon=gate_epsilon,
        worst_client=report.clients[final.argmax()],
        largest_spend=final.max(),
        cross_check=second,
    )


def _outcome(
    report: Report, faults: list[Finding], limits: dict[str, float | None]
) -> tuple[Outcome, list[Finding]]:
    """The gravest thing that is wrong, and the findings that show it."""
    if faults:
        return "does not hold", faults
    if report.guarantee is None:
        reason = str(report.no_guarantee_because)[:500]
        return "no guarantee", [Finding(field="guarantee", explanation=reason)]
    if found := leaks(report):
        leaked = [Finding(field=f"settings.{key}", explanation=text) for key, text in found]
        return "not for the data as given", leaked
    over = [
        Finding(field=f"guarantee.{key}", explanation=f"is {value}, and the policy allows {limit}")
        for key, value in report.guarantee
        if (limit := limits[key]) and value > limit
    ]
    return "over the limit" if over else "holds", over


def _extent(
    report: Report, path: Path | None, figures: Figures, keys: Keys | None
) -> tuple[list[str], list[str]]:
    """What an audit that found no fault did check besides the arithmetic, and what it did not."""
    checked, not_checked = [], []
    if found := [name for name in report.files if path and (path.parent / name).is_file()]:
        checked.append(f"the SHA-256 of {', '.join(found)}")
        checked += ["the guarantee that the model file states"] * (MODEL in found)
    if absent := [name for name in report.files if name not in found]:
        not_checked.append(f"{', '.join(absent)}: audit the run's whole folder to check them")
    elif not report.files:
        not_checked.append("the model and other results: the report holds no hash of them")
    if report.migrated_from:
        not_checked.append("whether a custom model or loss mixed records, as version 1 allowed")
    if keys is not None:
        checked.append(f"the signatures of all {len(keys):,} sites")
    elif path and path.with_name(SIGNATURES).is_file():
        not_checked.append("the sites' signatures: give their public keys with --keys")
    if figures.cross_check and figures.cross_check.epsilon is None:
        not_checked.append(f"a second price: {figures.cross_check.note}")
    return checked, not_checked


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which would keep rescanning a large report's objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
