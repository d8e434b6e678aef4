import json
import logging
import pickle
import subprocess
import sys
import warnings

import dp_accounting as dp
import pytest

from fedstas_dp.cli import main

STATED = "--noise 9.4 --rate 0.328 --steps 2000 --delta 1e-5"


def figures(capsys, *arguments):
    assert main(["epsilon", "--json", *map(str, arguments)]) == 0
    return json.loads(capsys.readouterr().out)


def by_dp_accounting(history):
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    for noise, rate, steps in history:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    return accountant.get_epsilon(1e-5)


def test_the_published_example_with_no_torch():
    code = (
        "import sys, fedstas_dp.cli\n"
        f"fedstas_dp.cli.main('epsilon --json {STATED}'.split())\n"
        "sys.exit('torch' in sys.modules)"
    )
    found = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert found["mu"] == pytest.approx(1.5686, rel=1e-3)
    assert found["epsilon"] == pytest.approx(by_dp_accounting([(9.4, 0.328, 2000)]), rel=1e-3)


def test_the_text_rounds_up(capsys):
    exact = figures(capsys, *STATED.split())["epsilon"]
    main(["epsilon", *STATED.split()])
    assert exact <= float(capsys.readouterr().out.split()[1]) < exact + 1e-3


def test_mu_comes_with_the_error_rates_that_it_covers(capsys):
    assert figures(capsys, *STATED.split())["mu_least_error_rate"] == 1e-10
    main(["epsilon", *STATED.split()])
    assert "1.57 for error rates above 1e-10" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_opacus_history(encoding, tmp_path, capsys):
    history, path = [(2.0, 0.05, 100), (3.0, 0.1, 40), (2.0, 0.05, 7)], tmp_path / "history.json"
    for saved in history, {"history": history, "mechanism": "prv"}:
        path.write_text(json.dumps(saved), encoding=encoding)
        found = figures(capsys, "--history", path, "--delta", 1e-5)["epsilon"]
        assert found == pytest.approx(by_dp_accounting(history), rel=2e-3)


def test_a_long_schedule_is_grouped_upwards(tmp_path, capsys):
    history = [(60 * 0.9998**step, 1.0, 1) for step in range(3000)]
    (path := tmp_path / "history.json").write_text(json.dumps(history))
    exact = sum(noise**-2 for noise, _, _ in history) ** 0.5
    assert exact < figures(capsys, "--history", path, "--delta", 1e-5)["mu"] < 1.01 * exact


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--noise nan", "--noise"),
        ("--noise 0", "--noise"),
        ("--rate 256", "--rate"),
        ("--steps 0", "--steps"),
        ("--delta nan", "--delta"),
        ("--delta 1", "--delta"),
        ("--history x", "either"),
    ],
)
def test_a_bad_number_is_named(change, cause, capsys):
    assert main(["epsilon", *STATED.split(), *change.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (pickle.dumps([(1.0, 0.1, 5)]), "not JSON"),
        (b'{"steps": 1}', "no list"),
        (b"[]", "no step"),
        (b"[1.0, 0.1, 5]", "entry 1: expected"),
        (b"[[1.0, 0.1, 5], [NaN, 0.1, 5]]", "entry 2: noise"),
    ],
)
def test_a_bad_history_is_named(content, cause, tmp_path, capsys):
    (path := tmp_path / "history").write_bytes(content)
    assert main(["epsilon", "--history", str(path), "--delta", "1e-5"]) == 2
    assert cause in capsys.readouterr().err


def test_the_smallest_delta(capsys):
    assert 60 < figures(capsys, *STATED.split(), "--delta", "5e-324")["epsilon"] < 70


def test_escape_codes_in_errors_and_warnings_are_shown_as_text(capsys, caplog, monkeypatch):
    name = "\x1b[2J\x9b"
    assert main(["epsilon", "--history", name, "--delta", "1e-5"]) == 2
    with pytest.raises(SystemExit):
        main(["epsilon", "--delta", "1e-5", name])

    def warn(_):
        logging.getLogger("fedstas_dp").warning("Column %s", name)
        print(warnings.formatwarning(name, UserWarning, "file", 1), file=sys.stderr)
        return 0

    monkeypatch.setattr("fedstas_dp.cli.epsilon.main", warn)
    main(["epsilon", "--delta", "1e-5"])
    shown = capsys.readouterr().err + caplog.messages[0]
    assert shown.count(r"\x1b[2J\x9b") == 4 and shown.replace("\n", "").isprintable()


def test_a_file_that_hides_the_privacy_package_is_named(tmp_path):
    (tmp_path / "privacy.py").write_text("raise SystemExit('the wrong file ran')")
    (script := tmp_path / "train.py").write_text("from fedstas_dp import run")
    failure = subprocess.run([sys.executable, script], capture_output=True, text=True).stderr
    assert f"{tmp_path / 'privacy.py'} hides the package `privacy`" in failure
