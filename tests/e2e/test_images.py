"""Each Dockerfile's own commands, in a clean environment, and then its entry point."""

import os
import re
import shutil
import stat
import subprocess
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import httpx
import pytest
import yaml

from specfleet_api.resource import SpeculativeDeployment
from specfleet_cli.cluster.agent.environment import expand
from specfleet_cli.cluster.ports import free_ports
from specfleet_operator.observe.snapshot import Observation
from specfleet_operator.policy.decide import decide
from specfleet_operator.policy.state import PolicyState
from specfleet_operator.render.children import render
from tests.support.assigned_user import AS_ASSIGNED_USER
from tests.support.deployment import NO_PODS, Resource, eventually, on_cpu, operator_down
from tests.support.dockerfile_replay import Image
from tests.support.paths import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(1800)]


@contextmanager
def built(dockerfile, folder, **build_args):
    try:
        yield Image(dockerfile, folder, **build_args)
    finally:
        shutil.rmtree(folder)


@contextmanager
def started(image, command, log, writable=(), env=None):
    """Runs until SIGTERM, as a user that the image does not know, and may write only under `writable`."""
    before = image.files()
    # Python would keep bytecode where the image's user cannot write. Every listener stays on loopback.
    env = image.stage.env | {"PYTHONDONTWRITEBYTECODE": "1", "SPECFLEET_HOST": "127.0.0.1"} | (env or {})
    with log.open("w") as output:
        process = subprocess.Popen([*AS_ASSIGNED_USER, *command], env=env, cwd=image.root, stdout=output, stderr=output)

    def healthy(url):
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).status_code == 200

    try:
        yield lambda url: eventually(lambda: healthy(url), 240, log.read_text)
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()
        process.wait()
    written = [path for path, _ in image.files().items() - before.items()]
    assert [path for path in written if not any(path.is_relative_to(image.path(w)) for w in writable)] == []


def assert_runs_as(image, pod):
    user, group = map(int, image.stage.settings["USER"].split(":"))
    assert 0 not in (user, group)
    assert image.stage.has("useradd", str(user))
    context = pod["securityContext"] | pod["containers"][0]["securityContext"]
    assert (context.get("runAsUser", user), context.get("runAsGroup", group)) == (user, group)
    assert pod["containers"][0]["command"][:2] == image.command()[:2]
    installed = [path for path in image.path("/opt").rglob("*") if not path.is_symlink()]
    assert [path for path in installed if not path.stat().st_mode & stat.S_IROTH] == []


def engine_pod(spec):
    """With its arguments expanded from the ConfigMap, as a kubelet would."""
    deployment = SpeculativeDeployment.model_validate({"metadata": {"name": "chat"}, "spec": spec})
    children = render(deployment, decide(deployment.spec, Observation(), PolicyState(), 0), "engine:1", "token")
    made = {child["kind"]: child for child in children}
    pod = made["Deployment"]["spec"]["template"]["spec"]
    data = made["ConfigMap"]["data"]
    [container] = pod["containers"]
    sources = {each["name"]: each.get("valueFrom", {}).get("configMapKeyRef") for each in container["env"]}
    variables = {name: data[source["key"]] for name, source in sources.items() if source}
    container["args"] = [expand(arg, variables) for arg in container["args"]]
    return pod


def test_the_operator_image_manages_a_resource_without_torch(cluster, namespace, tmp_path):
    (tmp_path / "image").mkdir()
    with built("Dockerfile.operator", tmp_path / "image") as image:
        installed = image.run("pip", "list", "--format=freeze").lower()
        assert "kopf==" in installed
        assert not re.search("^(torch|transformers|triton|nvidia)", installed, re.MULTILINE)
        assert not image.path("/src").exists()
        [deployment] = cluster.get("-n", "specfleet-system", "deployments")["items"]
        assert_runs_as(image, deployment["spec"]["template"]["spec"])

        (port,) = free_ports(1)
        command = [*image.command(), f"--port={port}", f"--kubeconfig={cluster.kubeconfig}", "--interval=1"]
        with operator_down(cluster), started(image, command, tmp_path / "log") as wait_until_healthy:
            wait_until_healthy(f"http://127.0.0.1:{port}")
            Resource(cluster, namespace, NO_PODS).condition("Ready")

        env = {"PATH": image.stage.env["PATH"]}
        assert re.search("chat +Ready", image.run(cluster.local.layout.kubectl, "specfleet", "-n", namespace, env=env))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    index = os.environ.get("TORCH_INDEX_URL", "")  # by default pip's own, so that a local wheel serves
    with built("Dockerfile.engine", tmp_path_factory.mktemp("image"), TORCH_INDEX_URL=index) as image:
        yield image


def test_the_engine_image_serves_with_the_arguments_of_a_pod(engine, tiny, tmp_path):
    assert "--draft" in engine.run(*engine.command())
    pinned = re.search("torch==.*", (ROOT / "constraints.txt").read_text())[0]
    assert pinned in engine.run("pip", "list", "--format=freeze")

    [container] = engine_pod(on_cpu(tiny.target, tiny.draft))["containers"]
    (port,) = free_ports(1)
    # The cpu back end refuses to start without its C library, when it is asked for by name.
    own = [f"--port={port}", "--grpc-port=0", "--control-port=0", "--backend=cpu", "--threads=1"]
    command = [*container["command"], *container["args"]]
    position = command.index("--") if "--" in command else len(command)
    command[position:position] = own
    env = {"HF_HUB_OFFLINE": "1", "SPECFLEET_CONTROL_TOKEN": "token"}
    with started(engine, command, tmp_path / "log", ["/scratch"], env) as wait_until_healthy:
        wait_until_healthy(url := f"http://127.0.0.1:{port}")
        request = {"model": "chat", "prompt": "Once", "max_tokens": 8, "ignore_eos": True}
        reply = httpx.post(f"{url}/v1/completions", json=request, timeout=60, trust_env=False).json()
        assert reply["usage"]["completion_tokens"] == 8


def test_the_engine_image_suits_a_gpu_pod(engine):
    pod = engine_pod(yaml.safe_load((ROOT / "examples/gpu.yaml").read_text())["spec"])
    assert_runs_as(engine, pod)
    assert engine.stage.has("apt-get", "install", "gcc", "libc6-dev")
    assert engine.path("/scratch").stat().st_mode & stat.S_IRWXO == stat.S_IRWXO

    [container] = pod["containers"]
    home = next(each["value"] for each in container["env"] if each["name"] == "HOME")
    assert engine.moved(home) == engine.stage.env["HOME"]
    assert home in [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")]
    models = engine.run("python", "-c", "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)")
    assert models.startswith(engine.moved(home))


def test_the_engine_image_has_the_libraries_that_nccl_loads_for_rdma(engine):
    assert engine.stage.has("apt-get", "install", "libibverbs1", "ibverbs-providers")


def test_triton_can_build_with_what_the_engine_image_has(engine, tmp_path):
    """PyTorch's CPU build brings no Triton, so the tests' own is lent to the image's Python."""
    (tmp_path / "triton").symlink_to(find_spec("triton").submodule_search_locations[0])
    script = """
from triton.runtime.build import compile_module_from_src
source = '''#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }'''
print(compile_module_from_src(source, "launcher").__file__)
"""
    module = engine.run("python", "-c", script, env={"PYTHONPATH": str(tmp_path)})
    assert module.startswith(engine.stage.env["HOME"])
