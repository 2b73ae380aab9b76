"""The quickstart's blocks for each platform, run in order in one shell, on a cluster of their own.

helm, kubectl, openssl and curl are real. The platform's tools only note their arguments, and the test plays the load
balancer. No GPU is here, so on GKE and EKS it also moves the resource to a tiny model on a CPU.
"""

import json
import re
import shutil
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from specfleet_api.kube.labels import DEPLOYMENT_LABEL
from tests.support.cluster import running_cluster
from tests.support.deployment import SYSTEM, addresses_of, on_cpu
from tests.support.foreign_kinds import stand_in_crds
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(1800)]

GKE_KINDS = {
    "Gateway": ("gateway.networking.k8s.io", "v1", "gateways"),
    "HTTPRoute": ("gateway.networking.k8s.io", "v1", "httproutes"),
    "GCPBackendPolicy": ("networking.gke.io", "v1", "gcpbackendpolicies"),
    "HealthCheckPolicy": ("networking.gke.io", "v1", "healthcheckpolicies"),
}
STAND_INS = r"""
note() { echo "$*" >> "$NOTES"; }
docker() { note docker "$@"; }
kind() { note kind "$@"; }
eksctl() { note eksctl "$@"; }
gcloud() { note gcloud "$@"; echo project; }
aws() { note aws "$@"; echo 123456789012 || true; }
helm() { if [[ $* == *--repo* ]]; then note helm "$@"; else command helm "$@"; fi; }
kubectl() {
  case "$1 $2" in
    "port-forward service/chat") exec sleep infinity > /dev/null 2>&1 ;;
    "wait specdep/chat") command kubectl patch specdep/chat --type=merge --patch "$WITHOUT_GPU" ;;
    "wait gateway/chat") command kubectl patch gateway/chat --type=merge --patch '{"status": {
      "addresses": [{"value": "127.0.0.1"}], "conditions": [{"type": "Programmed", "status": "True"}]}}' ;;
    "wait ingress/chat") command kubectl patch ingress/chat --subresource=status --type=merge \
      --patch '{"status": {"loadBalancer": {"ingress": [{"hostname": "localhost"}]}}}' ;;
  esac
  command kubectl "$@"
}
curl() {
  pod=$(command kubectl get pods -o jsonpath='{.items[*].status.podIP}')
  command curl --connect-to "127.0.0.1:8000:${pod:?}:8000" "${@/%:443/:$BALANCER_PORT}"
}
trap 'kill $(jobs -p) 2> /dev/null || true' EXIT
"""


def script(platform):
    """The cluster section's blocks, less those whose paragraph begins "**On ...**" with other platforms."""
    section = (ROOT / "docs/quickstart.md").read_text().partition("## Serve a model on a cluster")[2]
    blocks = re.findall(r"^(?:\*\*On ([^*]*)\*\*[^\n]*\n\n)?```sh\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    return "".join(block for platforms, block in blocks if not platforms or platform in platforms)


@pytest.fixture
def cluster(tmp_path):
    with running_cluster(tmp_path / "cluster", operator=False) as cluster:
        cluster.kubectl("create", "-f", "-", input=stand_in_crds(GKE_KINDS))
        cluster.kubectl("wait", "crds", "--all", "--for=condition=Established")
        yield cluster


def engine_url(cluster):
    [address] = addresses_of(cluster.get("pods", "-l", f"{DEPLOYMENT_LABEL}=chat")["items"])
    return f"http://{address}:8000"


@contextmanager
def load_balancer(cluster, folder):
    """Yields a loopback port that ends TLS with the certificate made under `folder`, and asks the engine."""

    class Forward(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            url = engine_url(cluster) + self.path
            reply = httpx.post(url, content=body, headers=dict(self.headers), timeout=120, trust_env=False)
            self.send_response(reply.status_code)
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

    class Server(HTTPServer):
        def get_request(self):
            connection, address = super().get_request()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*folder.glob("*/cert.pem"), *folder.glob("*/key.pem"))
            return context.wrap_socket(connection, server_side=True), address

    with Server(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.parametrize("platform", ["kind", "GKE", "EKS"])
def test_the_quickstart_ends_in_a_reply_that_needs_the_key(cluster, tiny, tmp_path, platform):
    programs = tmp_path / "bin"  # the whole PATH, so that no block can reach a real cloud's tool
    programs.mkdir()
    for program in (cluster.local.layout.kubectl, cluster.local.layout.helm):
        (programs / program.name).symlink_to(program)
    for name in ("curl", "openssl", "mktemp", "sleep"):
        (programs / name).symlink_to(shutil.which(name))
    without_gpu = {} if platform == "kind" else {"spec": on_cpu(tiny.target, tiny.draft)}
    env = {"PATH": programs, "TMPDIR": tmp_path, "NOTES": tmp_path / "notes", "WITHOUT_GPU": json.dumps(without_gpu)}
    unkeyed = 'curl --silent --write-out "\\nwithout the key: %{http_code}\\n" http://127.0.0.1:8000/v1/models\n'
    # The last command that asks the model is followed by the clean-up.
    steps, asks, clean_up = script(platform).rpartition('-d "$REQUEST"\n')

    with load_balancer(cluster, tmp_path) as port:
        command = [shutil.which("bash"), "-euc", STAND_INS + steps + asks + unkeyed + clean_up]
        done = subprocess.run(command, cwd=ROOT, env=env | {"BALANCER_PORT": str(port)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "chat.completion.chunk" in done.stdout
    assert "data: [DONE]" in done.stdout
    assert "without the key: 401" in done.stdout

    notes = (tmp_path / "notes").read_text()
    built = re.findall(r"^docker build .*-t (\S+)", notes, re.MULTILINE)
    shipped = " ".join(re.findall(r"^(?:docker push|kind load docker-image --name \S+) (.*)", notes, re.MULTILINE))
    [container] = cluster.get("-n", SYSTEM, "deployment/specfleet-operator")["spec"]["template"]["spec"]["containers"]
    [engine_image] = (arg.partition("=")[2] for arg in container["args"] if arg.startswith("--engine-image="))
    assert built == shipped.split() == [container["image"], engine_image]
    assert [path for path in re.findall(r" -f (\S+)", notes) if not (ROOT / path).is_file()] == []
    assert cluster.get("gateways,ingresses")["items"] == []
