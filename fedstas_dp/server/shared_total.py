"""What a shared ledger's total keeps back. It follows from the plan and the ledger alone."""

import numpy as np

from fedstas_dp.protocol.plan import Plan
from privacy import Gaussian, Ledger, PlanGate, RenyiFilter, Unprotected
from privacy.core.schema import Ints
from privacy.report import EVALUATION, EVALUATION_RANGE, SKETCH

_ROUNDING = 1e-11  # more than the ledger adds to a charge


def rounds_in_total(plan: Plan, total: Ledger, *first: Gaussian) -> Ints:
    """The rounds that each client's total pays for, after `first` and before the evaluation."""
    gate = total.gate or RenyiFilter.fit(total.terms.budget)
    assert not isinstance(gate, PlanGate) and not isinstance(plan.update, Unprotected)
    # A round may start with a sketch, which must not take from the evaluation.
    sketched = plan.sketches > 1 and bool(plan.initial.holdout)
    kept = EVALUATION_RANGE, EVALUATION, *[SKETCH] * sketched
    others = (*first, *(each.mechanism for each in plan.releases if each.channel in kept))
    reserve = sum(gate.measure(each.cost) + _ROUNDING for each in others)
    price = gate.measure(plan.update.cost) + _ROUNDING
    if plan.sampling.sizes == "each_round" and plan.initial.size_report:
        price += gate.measure(plan.initial.size_report.cost)
    return ((total.filter_balances() - reserve) / price).clip(0).astype(np.int64)


def payers(plan: Plan, ledger: Ledger, clients: Ints, channel: str) -> Ints:
    """Those of the clients that can pay for this statistic or sketch, and for a round after it."""
    if isinstance(mechanism := plan.mechanism(channel), Unprotected):
        return clients
    able = ledger.affordable(clients, mechanism, channel) > 0
    if ledger.total is not None:
        able &= rounds_in_total(plan, ledger.total, mechanism)[clients] > 0
    return clients[able]
