"""Sweeps on a real Dask cluster of two worker processes, all on loopback."""

import json
import socket

import pytest

from fedstas_dp.cli import main
from fedstas_dp.errors import InputError
from fedstas_dp.sweep import sweep, worker
from privacy import Ledger, audit

pytestmark = pytest.mark.dask

LOOPBACK = "127.0.0.1"


@pytest.fixture(scope="module")
def cluster():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host=LOOPBACK,
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": f"{LOOPBACK}:0"},  # Its health routes remain.
    ) as started:
        yield started


def test_everything_listens_on_loopback(cluster):
    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {LOOPBACK}


def test_a_killed_worker_loses_no_run_and_refunds_no_spend(cluster, own, out, dies_once):
    on_round, nothing_was_refunded = dies_once
    ledger = out.parent / "shared-ledger.jsonl"
    settings = {"rounds": 4, "clients_per_round": 2, "budget.gate": "filter"}
    settings |= {"budget.ledger": ledger, "budget.total_epsilon": 100}
    finished = {}

    def remember(_):
        for path in out.rglob("report.json"):
            finished.setdefault(path, path.read_bytes())

    address = cluster.scheduler_address
    outcome = sweep(
        settings, out=out, seeds=8, scheduler=address, on_run=remember, on_round=on_round, **own
    )
    assert outcome.complete, outcome.failures
    nothing_was_refunded()
    assert len(finished) == 8
    assert all(path.read_bytes() == was and audit(path).holds for path, was in finished.items())
    charges = sum(len(json.loads(report)["charges"]) for report in finished.values())
    assert sum(each.channel != "carried over" for each in Ledger.open(ledger).history()) == charges


def test_the_command_uses_the_cluster(cluster, out, monkeypatch):
    monkeypatch.setattr("fedstas_dp.run", None)  # A run in this process would fail.
    command = ["sweep", "--out", str(out), "--scheduler", cluster.scheduler_address, "--seeds", "2"]
    assert main([*command, "--set", "rounds=2", "budget.gate=filter"]) == 0
    assert len(list(out.rglob("report.json"))) == 2


def test_a_lock_that_does_not_reach_the_workers_is_refused(cluster, small, out, monkeypatch):
    monkeypatch.setattr(worker, "FileLock", lambda path, **_: Local(path))

    class Local:
        def __init__(self, path):
            self.acquire, self.release = path.touch, lambda: None

    with pytest.raises(InputError, match="do not exclude other machines"):
        sweep(small, out=out, scheduler=cluster.scheduler_address)
    assert not out.exists()


def test_an_absent_scheduler_is_named(small, out):
    import dask

    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        unused.bind((LOOPBACK, 0))
        with pytest.raises(InputError, match="cannot connect"):
            sweep(small, out=out, scheduler=f"tcp://{LOOPBACK}:{unused.getsockname()[1]}")
