"""The refund service, under real servers with four workers."""

from __future__ import annotations

import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import keelog
from processes import TIMEOUT_SECONDS, get_leader_pid, wait_until

ROOT = Path(__file__).parents[2]
WORKER_COUNT = 4
UVICORN = ["uvicorn", "--uds=http.sock", "--timeout-worker-healthcheck=60"]
GUNICORN = ["gunicorn", "--bind=unix:http.sock", "--no-control-socket", "--preload", "-k", "asgi"]
REFUNDED = (200, {"result": "refunded 40"})


class Service:
    def __init__(self, directory, command):
        self.directory = directory
        self.log_path = directory / "refunds.keelog"
        self.output_path = directory / "server.txt"
        (directory / "bank.txt").touch()
        with self.output_path.open("a") as output:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    *command,
                    f"--workers={WORKER_COUNT}",
                    "fastapi_refunds:app",
                ],
                cwd=directory,
                env={**os.environ, "PYTHONPATH": str(ROOT / "python" / "examples")},
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.output_path.read_text())

    def wait_for_startups(self, count):
        wait_until(lambda: self.output_path.read_text().count("startup complete") >= count)

    def list_worker_pids(self):
        pids = re.findall(r"Started server process \[(\d+)\]", self.output_path.read_text())
        return [int(pid) for pid in pids]

    def kill_worker(self, pid):
        assert pid in self.list_worker_pids()
        os.kill(pid, signal.SIGKILL)

    def post(self, target):
        """Returns `None` if the worker died or stopped before it responded."""
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            try:
                connection.sock.connect(str(self.directory / "http.sock"))
                connection.request("POST", target)
                response = connection.getresponse()
                return response.status, json.loads(response.read())
            except (ConnectionError, FileNotFoundError, http.client.IncompleteRead):
                return None

    def refund(self, order):
        return wait_until(lambda: self.post(f"/refunds/{order}?amount=40"))

    def list_refunded_orders(self):
        lines = (self.directory / "bank.txt").read_text().splitlines()
        return [int(line.split()[0]) for line in lines]

    def get_holder_pid(self):
        (pid,) = wait_until(keelog.Reader(self.log_path).holders).values()
        return pid


@pytest.fixture(scope="module")
def keelog_binary():
    command = ["cargo", "build", "--quiet", "--bin=keelog", "--message-format=json"]
    messages = map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines())
    return next(it["executable"] for it in messages if it.get("executable"))


@pytest.fixture
def service(tmp_path_factory):
    # A short directory name, since a socket's path is limited to about 100 bytes.
    with contextlib.closing(Service(tmp_path_factory.mktemp("u"), UVICORN)) as service:
        service.wait_for_startups(WORKER_COUNT)
        yield service


def test_it_serves_through_kills_and_a_rolling_restart(service):
    responses, is_stopping = {}, threading.Event()

    def send_requests():
        for order in itertools.takewhile(lambda _: not is_stopping.wait(0.01), itertools.count()):
            responses.setdefault(order, []).append(service.refund(order))

    def wait_for_traffic():
        expected_count = len(responses) + 10
        wait_until(lambda: len(responses) >= expected_count)

    with ThreadPoolExecutor() as executor:
        clients = [executor.submit(send_requests) for _ in range(3)]
        try:
            wait_for_traffic()
            leader_pid = get_leader_pid(service.log_path)
            other_pids = set(service.list_worker_pids()) - {leader_pid}
            for index, pid in enumerate([other_pids.pop(), leader_pid, None], start=1):
                service.kill_worker(pid or get_leader_pid(service.log_path))
                wait_for_traffic()
                service.wait_for_startups(WORKER_COUNT + index)
            service.process.send_signal(signal.SIGHUP)
            service.wait_for_startups(2 * WORKER_COUNT + 3)
            wait_for_traffic()
        finally:
            is_stopping.set()
        for client in clients:
            client.result()

    orders = service.list_refunded_orders()
    assert len(orders) == len(set(orders))
    # A kill leaves unknown at most the calls that were running: one for each client.
    unknown_orders = {order for order, it in responses.items() if it != [REFUNDED] * len(it)}
    assert len(unknown_orders) <= 3 * len(clients)
    for order in unknown_orders:
        assert {body.get("code") for _, body in responses[order]} == {"outcome_unknown"}
    assert set(responses) - unknown_orders <= set(orders)
    assert "Traceback" not in service.output_path.read_text()
    keelog.Reader(service.log_path).verify()


def test_a_dead_workers_calls_are_recovered_or_settled(keelog_binary, service):
    def run_keelog(command, *arguments):
        command = [keelog_binary, command, service.log_path, *arguments]
        return subprocess.run(command, timeout=TIMEOUT_SECONDS).returncode

    with ThreadPoolExecutor() as executor:
        request = executor.submit(service.post, "/refunds/17?amount=40&delay=600")
        wait_until(service.list_refunded_orders)
        service.kill_worker(service.get_holder_pid())
        assert request.result() is None
    # A replacement worker would recover at startup, so wait for it before testing the watch.
    service.wait_for_startups(WORKER_COUNT + 1)
    status, body = service.refund(17)
    assert (status, body["code"]) == (409, "outcome_unknown")
    assert run_keelog("status") == 3
    call = [f"--session={body['session']}", f"--call={body['call_id']}"]
    assert run_keelog("settle", *call, '--result="refunded 40"') == 0
    assert [service.refund(order) for order in (17, 18)] == [REFUNDED, REFUNDED]
    assert service.list_refunded_orders() == [17, 18]

    with ThreadPoolExecutor() as executor:
        executor.submit(service.post, "/receipts/17?delay=600")
        reader = keelog.Reader(service.log_path)

        def is_dispatched():
            reader.refresh()
            return any(it.get("tool") == "write_receipt" for _, it in reader.all_events())

        wait_until(is_dispatched)
        # With the supervisor stopped, no replacement starts, so only a watch can recover the call.
        service.process.send_signal(signal.SIGSTOP)
        service.kill_worker(service.get_holder_pid())
    wait_until((service.directory / "receipt-17.txt").exists)


def test_gunicorn_workers_use_a_preloaded_log(tmp_path_factory):
    with contextlib.closing(Service(tmp_path_factory.mktemp("g"), GUNICORN)) as service:
        with ThreadPoolExecutor(8) as executor:
            responses = list(executor.map(service.refund, sorted([*range(20)] * 4)))
        assert responses == [REFUNDED] * 80
        assert sorted(service.list_refunded_orders()) == [*range(20)]
        assert get_leader_pid(service.log_path) == service.process.pid
        service.process.terminate()
        assert service.process.wait(TIMEOUT_SECONDS) == 0
        assert "Traceback" not in service.output_path.read_text()
