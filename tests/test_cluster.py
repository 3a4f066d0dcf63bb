"""A real Dask scheduler and two worker processes on loopback, and budgets that processes share."""

import json
import subprocess
import sys
import threading
import time

import pytest

from coldbelief.annealing.budget import Budget
from coldbelief.errors import BudgetError

distributed = pytest.importorskip("distributed")
QUICK = ["--layers", "6,6", "--epochs", 3, "--pretrain-updates", 4, "--sampler", "cd", "--folds", 4]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, and the workers' processes, which start in another folder."""
    file, local = tmp_path / "scheduler.json", ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address"]

    def start(*words):
        command = [sys.executable, "-m", "dask", *words, "--scheduler-file", file, *local, "127.0.0.1:0"]
        return subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)

    processes = [
        start("scheduler", "--port", "0"),
        *(start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)),
    ]
    try:
        with distributed.Client(scheduler_file=file, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, 120)
            address = client.scheduler.address
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.slow
def test_a_cluster_gives_the_serial_result_even_if_a_worker_is_killed(cli, cluster, tissue, tmp_path, monkeypatch):
    address, workers = cluster
    monkeypatch.chdir(tissue.parent)
    cli("crossval", tissue.name, "--out", tmp_path / "serial", *QUICK)

    def kill_one_at_work():
        wait_until(lambda: len(list((tmp_path / "spread").glob(".unfinished/repeat*"))) >= 2)
        workers[0].kill()

    killer = threading.Thread(target=kill_one_at_work)
    killer.start()
    cli("crossval", tissue.name, "--out", tmp_path / "spread", "--cluster", address, *QUICK)
    killer.join()
    assert [worker.poll() is None for worker in workers] == [False, True]
    for name in ("predictions.csv", "metrics.json"):
        assert (tmp_path / "spread" / name).read_bytes() == (tmp_path / "serial" / name).read_bytes()

    options = "--layers", "6,6", "--epochs", 0, "--pretrain-updates", 4, "--chip", "dw2x", "--cluster", address
    cli("crossval", tissue.name, "--out", tmp_path / "chip", *options, "--folds", 2)
    layers = json.loads((tmp_path / "chip/metrics.json").read_text())["pretraining"]
    budget = 0.8 * sum(layer["chip_seconds"] for layer in layers)  # ample for either fold alone
    output = cli(
        "crossval", tissue.name, "--out", tmp_path / "short", *options, "--folds", 2, "--chip-seconds", budget, status=2
    )
    assert "Stopped before exceeding" in output
    assert budget / 2 < float((tmp_path / "short/.unfinished/chip-seconds").read_text()) <= budget


def test_budgets_with_one_ledger_spend_together(tmp_path):
    first, second = Budget(1.0), Budget(1.0)
    first.ledger = second.ledger = tmp_path / "ledger"
    first.settle(first.reserve(0.5), 0.6)
    with pytest.raises(BudgetError, match=r"0\.60 s used"):
        second.reserve(0.5)
    second.reserve(0.3)
    with pytest.raises(BudgetError):
        first.reserve(0.1)
