"""A budget for a training loop written with Opacus. Importing this package loads torch.

The bridge charges what a loop did, or refuses the step. It follows each batch through the model and
the loss to see that records stay apart, unless the batch is one record. It makes the draws and the
noise itself. Opacus takes its sampling rate and divisor from the true number of records, so epsilon
takes that number as public unless the caller declares another.
"""

import math
from typing import Any, get_args

from opacus.optimizers import DPOptimizer
from torch.utils.data import DataLoader

from privacy.core.budget import Budget
from privacy.core.client_index import Client
from privacy.core.errors import UnaccountableLoop
from privacy.core.gates import GateKind
from privacy.ledger import Ledger
from privacy.opacus_bridge import following, patches
from privacy.opacus_bridge.constants import declare_public
from privacy.opacus_bridge.meter import Payer

__all__ = ["attach_budget", "declare_public"]


def attach_budget(
    optimizer: DPOptimizer,
    data_loader: DataLoader[Any],
    budget: Budget | Ledger,
    client: Client | None = None,
    channel: str = "update",
    *,
    gate: GateKind | None = None,
    records: int | None = None,
    batch_size: int | None = None,
) -> Ledger:
    """Charge each `optimizer.step()` before its noise is drawn, and return the ledger.

    A step that would overspend raises `BudgetExceeded`, and one whose cost cannot be stated raises
    `UnaccountableLoop`. Either drops its gradients and leaves the parameters as they were. The
    budget stays with the model's parameters through any later `make_private`.

    Args:
        optimizer: The optimizer that `make_private` returned.
        data_loader: The loader that `make_private` returned.
        budget: A budget, or a ledger to charge. Given the budget that the model already has, the
            bridge carries on with the same ledger. A copy of a model that has been trained on
            these records needs that ledger.
        client: Who pays, if the ledger has several clients.
        channel: The name under which steps are charged.
        gate: The gate to freeze at the first step, if the ledger has none yet. A `"plan"` admits
            the most steps like the first, and a `"filter"` lets the noise and rate change. The
            default is a plan for a `Budget` with no Opacus scheduler, and otherwise a filter.
        records: A public count of the records, which need not be exact. With `batch_size`, it sets
            the sampling rate, the steps in a pass and the divisor. Without it, Opacus takes them
            from the true count, which the weights can then reveal. Give it before anything reads
            the loader's length, and import this package before `make_private`.
        batch_size: The batch size to expect if there are that many `records`.
    """
    if gate not in (None, *get_args(GateKind)):
        raise ValueError(f"gate must be one of {get_args(GateKind)}, not {gate!r}")
    size = None
    if (records, batch_size) != (None, None):
        if not (records and batch_size and 1 <= batch_size <= records < math.inf):
            raise ValueError("pass both records and batch_size, with 1 <= batch_size <= records")
        size = records, batch_size
    earlier = following.payer_of(optimizer)
    if isinstance(budget, Ledger):
        ledger, gate, bare = budget, gate or "filter", False
    elif earlier is None:
        ledger, bare = Ledger(budget), True
    elif dict(earlier.ledger.terms.budget) == {"epsilon": budget.epsilon, "delta": budget.delta}:
        ledger, gate, bare = earlier.ledger, gate or earlier.gate, earlier.bare
    else:
        raise UnaccountableLoop(
            f"this model already has a budget ({earlier.ledger.terms.budget}), and another would "
            "forget its spend. To charge a separate account on purpose, pass a Ledger"
        )
    if client is None and len(ledger) > 1:
        raise ValueError("the ledger has several clients: say which one this loop trains on")
    if ledger.terms.scope.unit != "record":
        raise UnaccountableLoop(f"Opacus clips each record, not each {ledger.terms.scope.unit}")
    position = int(ledger.positions([0 if client is None else client])[0])
    if earlier is not None and earlier.ledger is ledger and earlier.client == position:
        size = size or earlier.size
    payer = Payer(ledger, position, channel, gate, bare, size)
    following.follow(optimizer, data_loader, payer)
    patches.install()
    return ledger
