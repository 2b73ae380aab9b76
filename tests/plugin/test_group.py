"""A headless worker lives exactly as long as its leader needs it."""

import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

WORKER = """
import sys, time
from specfleet_vllm.group import Leader, run_worker

def rank():
    time.sleep(int(sys.argv[3]))

sys.exit(not run_worker(rank, Leader("127.0.0.1", int(sys.argv[1]), int(sys.argv[2]), "token")))
"""


class Retire(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.asked = (self.path, self.headers["Authorization"])
        self.send_response_only(202)
        self.end_headers()


@pytest.fixture
def start():
    """Starts a worker, and returns it with the leader's end of its connection to the store."""
    workers = []

    def start(http_port, rank_s=600):
        ports = [str(store.getsockname()[1]), str(http_port)]
        workers.append(subprocess.Popen([sys.executable, "-c", WORKER, *ports, str(rank_s)]))
        return workers[-1], store.accept()[0] if rank_s else None

    with socket.create_server(("127.0.0.1", 0)) as store:
        yield start
    for worker in workers:
        worker.kill()


@pytest.fixture
def loading_port():
    """A port that is bound and does not listen, like vLLM's while it loads."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def test_a_worker_that_must_stop_has_its_leader_drain_and_outlives_it(start):
    with HTTPServer(("127.0.0.1", 0), Retire) as http:
        worker, connection = start(http.server_port)
        worker.terminate()
        http.handle_request()
    assert http.asked == ("/specfleet/retire", "Bearer token")
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(0.5)
    connection.close()
    assert worker.wait() == 0


def test_a_worker_exits_when_its_leader_is_gone(start, loading_port):
    worker, connection = start(loading_port)
    connection.close()
    assert worker.wait() == 0


def test_a_worker_stops_at_once_while_its_leader_does_not_serve(start, loading_port):
    worker, connection = start(loading_port)
    with connection:
        worker.terminate()
        assert worker.wait() == 0


def test_a_rank_that_ends_by_itself_is_a_failure(start, loading_port):
    worker, _ = start(loading_port, rank_s=0)
    assert worker.wait() == 1
