"""The privacy report of a run, from the server's state."""

import datetime
from collections import defaultdict
from collections.abc import Sequence

from fedstas_dp.config.files import PATH_KEYS, flattened
from fedstas_dp.engine.disclosure import no_guarantee_because, not_protected, pretraining, remarks
from fedstas_dp.engine.job import Job
from fedstas_dp.protocol.plan import Plan
from fedstas_dp.server.holdout import released_counts
from fedstas_dp.server.loop import Server
from fedstas_dp.server.optimizer import local_learning_rate
from privacy import Charge, Report
from privacy.report import (
    EVALUATION,
    EVALUATION_RANGE,
    SIZE,
    SKETCH,
    UPDATE,
    Channel,
    Performance,
    Promise,
    library_versions,
    observers,
)


def make_report(
    job: Job,
    server: Server,
    notes: Sequence[str],
    federated: bool,
    interrupted: bool,
    performance: Performance | None,
) -> Report:
    """The report so far, with no hashes of files yet. `notes` are added to its own."""
    config, plan, ledger, public = job.config, server.plan, server.ledger, job.public
    budget, scope, size_epsilon = ledger.terms.budget, ledger.terms.scope, plan.initial.size_epsilon
    charges, channels, reason = ledger.history(), _channels(plan), no_guarantee_because(config)
    if job.void_because:
        reason = f"This run has no guarantee: {job.void_because}."
    lost = _lost_charges(server, channels, charges)
    has_strata = plan.gate is not None and server.known.sketches is not None
    held = () if reason or not plan.gate else observers(budget, scope, size_epsilon, plan.gate)
    return Report(
        date=datetime.date.today(),
        guarantee=None if reason else budget,
        no_guarantee_because=reason,
        promise=Promise.of(scope, public.benchmark, federated),
        observers=tuple(held),
        masks=("real" if federated else "simulated") if scope.trust == "distributed" else None,
        not_protected=(
            *not_protected(config, plan),
            *public.unprotected,
            *_real_holders(job),
            *pretraining(job.task.encoder),
        ),
        budget=budget,
        covers=config.budget.covers,
        repeatable_noise=config.noise_seed is not None,
        size_epsilon=size_epsilon,
        gate=plan.gate,
        gate_reason=plan.gate_reason,
        sampling=plan.sampling,
        channels=channels,
        noise_by_turns=plan.noise == "by_turns",
        backend=job.task.backend.name,
        files={},
        interrupted=interrupted,
        stopped=server.stopped,
        notes=(*remarks(config), *_notes(server, [charges[k] for k in lost]), *notes),
        versions=library_versions(),
        settings=_settings(job, plan),
        clients=public.names,
        spends=tuple(ledger.spends().tolist()),
        strata=server.known.strata if has_strata else None,
        rounds=tuple(finished.summary for finished in server.progress.rounds),
        performance=performance,
        charges=tuple(charges),
        lost_charges=lost,
    )


def _real_holders(job: Job) -> list[str]:
    dealt = job.config.unit == "client" and job.public.simulated and not job.public.benchmark
    return [
        "The clients are simulated. The guarantee is for the rows that were dealt to one of them, "
        "and not for all the data of any real holder."
    ] * dealt


def _channels(plan: Plan) -> tuple[Channel, ...]:
    """Each kind of release that the plan asks for, in the order of asking."""
    summed, report = plan.initial.summed, plan.initial.size_report
    rows: list[tuple[str, str, str, str, bool]] = []
    if report and plan.sampling.sizes == "once":
        rows.append((SIZE, "Size reports", report.kind, "once", False))
    for name in plan.statistics:
        rows.append((name, f"The statistic {name}", plan.mechanism(name).kind, "setup", summed))
    if plan.sketches:
        rows.append((SKETCH, "Gradient sketches", plan.mechanism(SKETCH).kind, "sketched", False))
    if report and plan.sampling.sizes == "each_round":
        rows.append((SIZE, "Size reports", report.kind, "drawn", False))
    rows.append((UPDATE, "Model updates", plan.update.kind, "drawn", summed))
    final = {EVALUATION_RANGE: "The range of the scores", EVALUATION: "Evaluation counts"}
    for name, title in final.items() if plan.initial.holdout else ():
        rows.append((name, title, plan.mechanism(name).kind, "final", summed))
    fields = "name", "title", "kind", "asked", "summed"
    return tuple(Channel.model_validate(dict(zip(fields, row, strict=True))) for row in rows)


def _settings(job: Job, plan: Plan) -> dict[str, object]:
    """The settings as run, less those that can hold a path or reproduce the noise."""
    config, hidden, scope = job.config, {*PATH_KEYS, "noise_seed"}, plan.initial.scope
    return {
        **{
            key: value
            for key, value in flattened(config).items()
            if key not in hidden and key.partition(".")[0] not in job.supplied
        },
        "client_list": job.public.client_list,
        "clients_per_round": plan.initial.cohort,
        "colluders": scope.colluders or None,
        "sites_per_person": scope.sites_per_person if scope.unit == "person" else None,
        "budget.rounds_per_client": plan.rounds_per_client,
        "evaluation.holdout": plan.initial.holdout,
        "selection.rule": config.rule,
        "server.average": config.average,
        "training.steps": config.steps,
        "training.clip": config.training.clip if scope.unit == "client" else config.clip,
        "training.learning_rate": local_learning_rate(config, plan),
        **job.supplied,
    }


def _lost_charges(
    server: Server, channels: Sequence[Channel], charges: list[Charge]
) -> tuple[int, ...]:
    """The charges that the results do not use. A repeated release uses its last attempt."""
    asked = {channel.name: channel.asked for channel in channels}
    made: dict[tuple[int, str], list[int]] = defaultdict(list)
    for position, charge in enumerate(charges):
        if asked[charge.channel] != "once":
            made[charge.round, charge.channel].append(position)
    lost = {position for positions in made.values() for position in positions}
    lost -= {made[0, name][-1] for name in server.setup.means if made[0, name]}
    for name, counts in released_counts(server.progress).items():
        lost -= set(made[len(server.progress.rounds) + 1, name] if counts.size else ())
    for finished in server.progress.rounds:
        for name, field in asked.items():
            positions = [at for at in made[finished.summary.round, name] if at < finished.charges]
            # An attempt at an update can be several charges, which together list its clients.
            waiting = len(getattr(finished.summary, field, ()))
            while positions and waiting > 0:
                lost.remove(position := positions.pop())
                waiting -= len(charges[position].clients) if name == UPDATE else waiting
    return tuple(sorted(lost))


def _notes(server: Server, lost: list[Charge]) -> list[str]:
    rounds, notes = [finished.summary for finished in server.progress.rounds], []
    clients = server.plan.initial.clients
    if first := next((each.round for each in rounds if each.eligible < clients), None):
        notes.append(
            f"From round {first}, some clients could not pay or were away. In such a round the "
            "average estimates the update of the eligible clients only."
        )
    if missing := sum(len(each.missing) for each in rounds):
        notes.append(
            f"{missing} requested updates did not arrive or were rejected. Each stays charged and "
            "counts as no change, which shortens that round's step and biases it towards the "
            "clients that answered."
        )
    if count := sum(len(charge.clients) for charge in lost):
        notes.append(f"Releases paid for and lost to an interruption or a missing reply: {count}.")
    return notes
