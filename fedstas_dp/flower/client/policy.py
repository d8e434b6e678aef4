"""What a site agrees to. Everything here reads the site's settings, and never its records."""

from collections.abc import Collection

from fedstas_dp.config.features import is_encoder
from fedstas_dp.config.schema import Config
from fedstas_dp.data.table_file import column_key
from fedstas_dp.flower.row_rules import PERSON, RowRules, RuleName
from fedstas_dp.flower.wire import MAX_STEPS, ExpectedReleases, Refusal, RunTerms
from fedstas_dp.protocol.input_statistics import INPUT_STATISTICS
from fedstas_dp.protocol.requests import ClientUpdateRequest, SumRequest
from fedstas_dp.protocol.table_statistics import TABLE_STATISTICS
from privacy import Scope, Unprotected
from privacy.report import EVALUATION, EVALUATION_RANGE, SKETCH, UPDATE


def own_scope(own: Config) -> Scope:
    """The weakest guarantee that the site accepts."""
    colluders = (own.colluders or 1) if own.trust == "distributed" else 0
    return Scope(
        unit=own.unit, trust=own.trust, sites_per_person=own.person_sites, colluders=colluders
    )


def check_run(
    own: Config, terms: RunTerms, expected: ExpectedReleases, statistics: Collection[str]
) -> None:
    """Refuse a run that the site's settings do not allow."""
    if terms.repeatable_noise != (own.noise_seed is not None):
        raise Refusal("simulation")
    if not terms.scope.implies(least := own_scope(own)):
        code = "trust" if terms.scope.unit == least.unit else "unit"
        code = "unit" if terms.scope.sites_per_person < least.sites_per_person else code
        raise Refusal(code, f"The run has {terms.scope}, and this site needs {least}")
    if terms.scope.trust != "local":
        _check_cohort(own, terms.scope, expected.cohort)
    asked = terms.model, terms.loss, terms.features
    if own.model_fields_set & {"model", "loss", "features"}:
        allowed = asked == (own.model, own.loss, own.features)
    else:
        allowed = terms.model in ("linear", "mlp", "cnn") and terms.loss is None
        allowed = allowed and not is_encoder(terms.features)
    if not allowed:
        raise Refusal("model", f"The server asks for the model, loss and features {asked}")
    statistics = (*statistics, *INPUT_STATISTICS, *TABLE_STATISTICS)
    for planned in expected.releases:
        if planned.channel not in (SKETCH, UPDATE, EVALUATION_RANGE, EVALUATION, *statistics):
            raise Refusal("release", f"The server asks for {planned.channel!r}")
        _check_steps(planned.mechanism.steps)


def check_rules(own: Config, run: RowRules) -> tuple[RuleName, ...]:
    """Refuse a run whose report would be false of this site. Gives the rules that it adds."""
    here, shared = RowRules.of(own.data), run.names()
    dropped = set(map(column_key, own.data.drop_columns))
    whole_file = not here.client_column and run.client_column not in dropped  # Nothing to divide.
    for name in (*shared, *PERSON * (own.unit == "person")):
        ours, theirs = getattr(here, name), getattr(run, name)
        if ours != theirs and not (name == "client_column" and whole_file):
            code = "unit" if name in (*PERSON, "id_column") else "partition"
            values = (repr(value) if value is not None else "unset" for value in (ours, theirs))
            detail = "data.{} is {} here and {} at the server".format(name, *values)
            raise Refusal(code, f"{detail}. Set the same in both")
    return tuple(n for n in here.names() if n not in shared and getattr(here, n) is not False)


def check_request(own: Config, scope: Scope, request: SumRequest) -> None:
    """Refuse a request for a sum that the site's settings do not allow, in a run of this scope."""
    if isinstance(request.mechanism, Unprotected):
        raise Refusal("unprotected")
    _check_steps(request.mechanism.steps)
    if isinstance(request, ClientUpdateRequest):
        _check_steps(request.local_steps.steps)
    if request.coefficients is not None:
        _check_cohort(own, scope, members := len(request.clients))
        if request.mechanism.shares > scope.shares(members):
            raise Refusal("cohort", "The noise is split into more shares than honest members add")


def _check_cohort(own: Config, scope: Scope, members: int) -> None:
    if members < (least := max(own.min_cohort or 1, scope.colluders + 1)):
        raise Refusal("cohort", f"The cohort has {members} members, and this site needs {least}")


def _check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise Refusal("request", f"It asks for {steps:,} steps, and the limit is {MAX_STEPS:,}")
