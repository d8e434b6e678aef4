"""What a run's report says of units and public rows must be true of every site."""

import pytest

from fedstas_dp import load_config
from fedstas_dp.cli import main
from fedstas_dp.errors import ConfigError, RunError
from fedstas_dp.flower.client.report import compare, site_report

BY_STAY = {"data.person_column": "stay", "data.drop_columns": ["patient"]}
RECORDS = {"unit": "record", "sites_per_person": None, "data.person_column": None}
RECORDS |= {"data.drop_columns": ["patient", "stay"]}


@pytest.fixture
def federate(wires, tmp_path):
    """Two sites, of which the second has `own` changes to the run's settings."""
    rows = (f"{k},{k % 2},p{k // 2},s{k}\n" for k in range(60))
    (path := tmp_path / "rows.csv").write_text("x,y,patient,stay\n" + "".join(rows))
    data = {"name": "table", "path": path, "label_column": "y", "labels": "0,1", "clients": 1}
    data |= {"columns.x.range": [0, 99], "person_column": "patient", "drop_columns": ["stay"]}
    settings = {f"data.{key}": value for key, value in data.items()}
    settings |= {"unit": "person", "sites_per_person": 1, "rounds": 1, "noise_seed": 1}

    def federation(own, run=None):
        own = {0: {"data.clients": 1}, 1: {"data.clients": 1, **own}}
        return wires(settings | (run or {}), own=own, names=("a", "b"))

    return federation


@pytest.mark.parametrize(
    ("own", "run", "key"),
    [
        (BY_STAY, {}, "person_column"),
        ({"data.exact_ids": True}, {}, "exact_ids"),
        ({"data.exact_ids": False}, {"data.exact_ids": True}, "exact_ids"),
        ({"data.id_column": None}, RECORDS | {"data.id_column": "stay"}, "id_column"),
        ({"data.exact_ids": True}, RECORDS | {"data.id_column": "stay"}, "exact_ids"),
    ],
    ids=str,
)
def test_a_site_with_other_units_than_the_run_refuses_it(federate, caplog, own, run, key):
    with pytest.raises(RunError, match=f"'b' refused .*{key}.*Nothing is spent"):
        federate(own, run).train()
    assert f"data.{key} is " in caplog.text


def test_a_server_must_say_what_a_person_is(federate):
    federation = federate({})
    federation.config = load_config(federation.config, {"data.person_column": None})
    with pytest.raises(ConfigError, match=r"data\.person_column: name"):
        federation.train()


@pytest.mark.parametrize(
    "added", [{"public_fraction": 0.3}, {"validation_fraction": 0.3}, {"id_column": "stay"}]
)
def test_the_report_lists_a_rule_that_only_a_site_has(federate, added):
    ((key, value),) = added.items()
    federation = federate({f"data.{key}": value}, RECORDS)
    for resume in False, True:
        notes = federation.train(resume=resume).report.notes
        (note,) = (note for note in notes if note.startswith("Site"))
        assert f"'b' sets data.{key}" in note and ("no protection" in note) == ("fraction" in key)


@pytest.mark.parametrize("change", [BY_STAY, {"data.exact_ids": True}], ids=str)
def test_a_total_keeps_its_persons_once_it_has_spent(federate, capsys, change):
    federation = federate(change)
    federation.own[1] = {"data.clients": 1, "data.person_column": "Patient"}
    federation.restart(1)
    result = federation.train()
    assert federation.checked(result) == [0, 0]
    federation.restart(1)
    federation.own[1] |= change
    with pytest.raises(ConfigError, match=r"counts spend for persons by .* 'patient'"):
        federation.restart(1)

    main(["federation", "report", str(folder := federation.folders[1])])
    assert "data.person_column = 'patient', data.exact_ids = false" in capsys.readouterr().out
    other = result.report.model_copy(update={"settings": result.report.settings | change})
    assert compare(site_report(folder), other).faults == (
        "the report states another definition of a person",
    )
