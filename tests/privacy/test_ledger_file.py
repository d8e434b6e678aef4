"""A ledger file may waste budget after a fault, and never refunds it."""

import errno
import os
import subprocess
import sys

import pytest

from privacy import Budget, Geometric, Ledger, LedgerError, SubsampledGaussian
from privacy.core.balances import Balances

BUDGET = Budget(epsilon=3, delta=1e-5)
STEP = SubsampledGaussian(noise_multiplier=5, rate=0.1, steps=10)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ledger.jsonl"


def charged(path, times):
    ledger = Ledger(BUDGET, path=path)
    for _ in range(times):
        ledger.charge(0, STEP)
    return ledger


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_file_keeps_terms_gate_spend_and_size_reports(path):
    own = {"b": Budget(epsilon=2, delta=1e-6)}
    first = Ledger(BUDGET, ["a", "b"], budgets=own, pure_epsilon=0.1, path=path, records="x\ny")
    first.charge(None, Geometric(epsilon=0.1), "size", released=[612, -3])
    first.charge(None, STEP, round=1)
    again = Ledger.open(path)
    assert (again.terms, again.gate, again.history()) == (first.terms, first.gate, first.history())
    assert again.remaining("b") == first.remaining("b")
    assert again.history()[0].released.tolist() == [612, -3]
    assert os.name != "posix" or path.stat().st_mode & 0o077 == 0


def test_going_back_to_an_earlier_round_refunds_nothing(path):
    older = charged(path, 1)
    spend = charged(path, 5).spend()
    assert older.spend() == spend
    older.charge(0, STEP, round=0)
    assert Ledger.open(path).spend() > spend


@pytest.mark.parametrize(
    "terms",
    [
        {"budget": Budget(epsilon=4, delta=1e-5)},
        {"clients": 2},
        {"pure_epsilon": 0.1},
        {"records": "others"},
        {"budgets": {0: Budget(epsilon=9, delta=1e-5)}},
    ],
)
def test_other_terms_are_refused(path, terms):
    charged(path, 1)
    with pytest.raises(LedgerError, match="was made with other"):
        Ledger(**{"budget": BUDGET, **terms}, path=path)


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"\n",
        b"a,b\n1,2\n",
        b"\x89PNG\x00",
        b'{"format":"privacy-report","version":1}',
        b'{"format":"privacy-ledger","version":2}',
    ],
)
def test_a_file_that_is_not_a_ledger_is_left_alone(path, content):
    path.write_bytes(content)
    for attempt in (lambda: charged(path, 1), lambda: Ledger.open(path)):
        with pytest.raises(LedgerError, match="not a ledger"):
            attempt()
    assert path.read_bytes() == content


def test_a_write_torn_at_any_byte_loses_no_whole_charge(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    charged(path, 2)
    whole = path.read_bytes()
    for end in range(len(whole)):
        path.write_bytes(whole[:end])
        complete = whole[:end].count(b'"clients":[0]}')
        assert charged(path, 1).charges == Ledger.open(path).charges == complete + 1


@pytest.mark.parametrize("damage", [b'"clients":[7]}', b'"clients":[0,0]}', b'"clients":[0'])
def test_a_damaged_line_is_refused_every_time(path, damage):
    watching = charged(path, 0)
    charged(path, 3)
    path.write_bytes(path.read_bytes().replace(b'"clients":[0]}', damage, 1))
    for attempt in (watching.spend, watching.spend, lambda: Ledger.open(path)):
        with pytest.raises(LedgerError, match="damaged after 0 charges"):
            attempt()


@pytest.mark.parametrize("keep", [None, 0, 3])
def test_a_file_removed_or_cut_short_while_in_use_is_noticed(path, keep):
    ledger = charged(path, 4)
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:keep]))
    for _ in range(2):
        with pytest.raises(LedgerError, match="while in use"):
            ledger.charge(0, STEP)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize(("owner", "name"), [(os, "fdopen"), (os, "fsync"), (Balances, "add")])
def test_after_a_failed_charge_memory_matches_the_file(path, monkeypatch, owner, name, error):
    ledger = charged(path, 2)
    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(owner, name, failing(error))
        ledger.charge(0, STEP)
    ledger.charge(0, STEP)
    assert ledger.charges == (3 if name == "fdopen" else 4)
    assert ledger.remaining() == Ledger.open(path).remaining()


def test_an_interrupt_while_catching_up_skips_no_charge(path, monkeypatch):
    watching, spend = charged(path, 1), charged(path, 5).spend()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Balances, "add", failing(KeyboardInterrupt()))
        watching.spend()
    assert watching.spend() == watching.largest_spend() == spend


def test_processes_that_race_and_die_spend_the_budget_once(path):
    code = (
        "import os, sys\n"
        "from privacy import *\n"
        "step = SubsampledGaussian(noise_multiplier=5, rate=0.1, steps=10)\n"
        "print(flush=True); input()\n"
        "ledger = Ledger(Budget(epsilon=3, delta=1e-5), path=sys.argv[1])\n"
        "try:\n"
        "    while ledger.charge(0, step): print('paid', flush=True)\n"
        "except BudgetExceeded: os._exit(0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", code, path], **pipes) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.flush()
    paid = sum(racer.communicate()[0].count(b"paid") for racer in racers)
    assert paid == Ledger.open(path).charges == Ledger(BUDGET).affordable(0, STEP)[0]


def test_a_total_in_the_same_file_is_refused(path):
    with pytest.raises(LedgerError, match="file of its own"):
        Ledger(BUDGET, path=path, total=charged(path, 0))


@pytest.mark.parametrize("reopen", [Ledger.open, lambda path: Ledger(BUDGET, path=path)])
def test_a_reopened_ledger_still_charges_its_total(tmp_path, reopen):
    total, step = Ledger(BUDGET, path=tmp_path / "total"), STEP
    allowed, made = total.affordable(0, step)[0], 0
    for name in "ab":
        Ledger(BUDGET, path=tmp_path / name, total=total)
        run = reopen(tmp_path / name)
        while run.can_pay(0, step):
            run.charge(0, step)
            made += 1
    assert made == total.charges == allowed > 0


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_ledger_whose_total_is_gone_can_be_read_but_not_charged(tmp_path, in_memory):
    total = Ledger(BUDGET, path=None if in_memory else tmp_path / "total")
    step = STEP
    Ledger(BUDGET, path=tmp_path / "run", total=total).charge(0, step)
    if not in_memory:
        total = Ledger.open(total.path.rename(tmp_path / "moved"))
    run = Ledger.open(tmp_path / "run")
    with pytest.raises(LedgerError, match="Pass that ledger as `total`"):
        run.charge(0, step)
    assert run.charges == 1 and run.spend() > 0
    Ledger.open(tmp_path / "run", total=total).charge(0, step)
    assert run.charges == total.charges == 2


def test_a_path_names_one_file_from_any_working_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.chdir(tmp_path)
    relative = charged("ledger.jsonl", 1)
    (tmp_path / "job").mkdir()
    monkeypatch.chdir("job")
    relative.charge(0, STEP)
    assert charged("~/ledger.jsonl", 1).charges == Ledger.open("~/ledger.jsonl").charges == 3
    assert not os.listdir()  # noqa: PTH208


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_processes_charge_the_ledger_that_they_inherit(path):
    code = f"""
import os
from privacy import Budget, Gaussian, Ledger
budget = Budget(epsilon=3, delta=1e-5)
total = Ledger(budget, path={str(path)!r})
ledger = Ledger(budget, path={f"{path}.run"!r}, total=total)
children = [os.fork(), os.fork()]
for _ in range(10):
    ledger.charge(0, Gaussian(noise_multiplier=50))
for child in filter(None, children if children[1] else ()):
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert Ledger.open(path).charges == Ledger.open(f"{path}.run").charges == 40
