"""The examples, applied to the real API server.

Flux and Argo CD do not run here. Their kinds get stand-in CRDs that take any field, unless SPECFLEET_GITOPS_CRDS names
a folder with the projects' own. The tests then do the controllers' part: they render and apply what each object names.
"""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from tests.support.deployment import NO_PODS, Resource, eventually, operator_down
from tests.support.foreign_kinds import stand_in_crds
from tests.support.gitops_health import EXAMPLES, HEALTH_CHECK, HEALTH_KEY, ROOT, argo, kstatus

pytestmark = pytest.mark.slow

FOREIGN = {
    "GitRepository": ("source.toolkit.fluxcd.io", "v1", "gitrepositories"),
    "Kustomization": ("kustomize.toolkit.fluxcd.io", "v1", "kustomizations"),
    "HelmRelease": ("helm.toolkit.fluxcd.io", "v2", "helmreleases"),
    "Application": ("argoproj.io", "v1alpha1", "applications"),
}
OVERLAYS = sorted(path for path in (EXAMPLES / "kustomize").iterdir() if path.name != "base")


@pytest.fixture(scope="module")
def tools(cluster):
    stand_ins = stand_in_crds(FOREIGN)
    source = ["-f", os.environ.get("SPECFLEET_GITOPS_CRDS", "-")]
    cluster.kubectl("create", *source, input=stand_ins)
    cluster.kubectl("wait", *source, "--for=condition=Established", input=stand_ins)
    for name in ("flux-system", "argocd"):
        cluster.kubectl("create", "namespace", name)
    yield
    cluster.kubectl("delete", "namespace", "flux-system", "argocd", "--wait=false")
    cluster.kubectl("delete", *source, input=stand_ins)


def apply(cluster, *source, input=None):
    found = json.loads(cluster.kubectl("apply", "--validate=strict", "-o", "json", *source, input=input))
    return found.get("items", [found])


def apply_without_pods(cluster, namespace, *source):
    """A quota keeps the models from loading. Everything up to the pods must be made."""
    cluster.kubectl("-n", namespace, "create", "quota", "no-pods", "--hard=pods=0")
    cluster.kubectl("-n", namespace, "wait", "quota/no-pods", "--for=jsonpath={.status.hard.pods}")
    [made] = (each for each in apply(cluster, "-n", namespace, *source) if each["kind"] == "SpeculativeDeployment")
    name = made["metadata"]["name"]
    cluster.kubectl("-n", namespace, "wait", f"specdep/{name}", "--for=condition=Stalled", "--timeout=90s")
    found = cluster.get("-n", namespace, f"specdep/{name}")
    assert (kstatus(found), argo(found)[0]) == ("Failed", "Degraded")
    assert "exceeded quota: no-pods" in argo(found)[1]
    assert found["metadata"]["generation"] == 1  # the operator left the spec as Git has it
    return found


def render(cluster, chart, release, namespace, values):
    command = [cluster.local.layout.helm, "template", release, ROOT / chart, "-n", namespace, "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def assert_installs(cluster, rendered, values):
    objects = apply(cluster, "--dry-run=server", "--server-side", "--force-conflicts", "-f", "-", input=rendered)
    [pod] = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    assert pod["containers"][0]["image"] == values["operator"]["image"]
    assert f"--engine-image={values['engine']['image']}" in pod["containers"][0]["args"]
    assert "CustomResourceDefinition" in [each["kind"] for each in objects]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_plain_example(cluster, namespace, example):
    apply_without_pods(cluster, namespace, "-f", example)


@pytest.mark.parametrize("overlay", OVERLAYS, ids=lambda path: path.name)
def test_kustomize_overlay(cluster, overlay):
    [made] = apply(cluster, "-f", overlay / "namespace.yaml")
    namespace = made["metadata"]["name"]
    try:
        spec = apply_without_pods(cluster, namespace, "-k", overlay)["spec"]
        assert (spec["device"], "autoscaling" in spec) == {"staging": ("cpu", False), "production": ("cuda", True)}[
            overlay.name
        ]
        assert cluster.kubectl("apply", "-k", overlay).count("unchanged") == 2
    finally:
        cluster.kubectl("delete", "namespace", namespace, "--wait=false")


def test_a_generated_secret_is_named_by_the_resource(cluster, tmp_path):
    shutil.copytree(EXAMPLES / "kustomize/base", tmp_path / "base")
    fields = ("hubTokenSecret", "apiKeySecret")
    patch = json.dumps([{"op": "add", "path": f"/spec/{field}", "value": "keys"} for field in fields])
    overlay = {
        "resources": ["base"],
        "secretGenerator": [{"name": "keys", "literals": ["HF_TOKEN=x"]}],
        "patches": [{"patch": patch, "target": {"name": "chat"}}],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    secret, resource = yaml.safe_load_all(cluster.kubectl("kustomize", tmp_path))
    assert {resource["spec"][field] for field in fields} == {secret["metadata"]["name"]} != {"keys"}


def test_flux_example(cluster, tools):
    source, operator, model = apply(cluster, "-f", EXAMPLES / "flux/sync.yaml")
    [release] = (each["spec"] for each in apply(cluster, "-f", ROOT / operator["spec"]["path"]))
    chart = release["chart"]["spec"]
    for spec in (operator["spec"], model["spec"], chart):
        assert spec["sourceRef"] == {"kind": source["kind"], "name": source["metadata"]["name"]}
    assert model["spec"]["dependsOn"] == [{"name": operator["metadata"]["name"]}]
    assert ROOT / model["spec"]["path"] in OVERLAYS
    rendered = render(cluster, chart["chart"], release["releaseName"], release["targetNamespace"], release["values"])
    assert_installs(cluster, rendered, release["values"])


def test_argo_cd_example(cluster, tools):
    operator, model = (each["spec"] for each in apply(cluster, "-f", EXAMPLES / "argocd/applications.yaml"))
    assert ROOT / model["source"]["path"] in OVERLAYS
    helm = operator["source"]["helm"]
    namespace = operator["destination"]["namespace"]
    first, second = (
        render(cluster, operator["source"]["path"], helm["releaseName"], namespace, helm["valuesObject"]) for _ in "12"
    )
    assert first == second  # or the Application would never be in sync
    assert "Secret" not in [each["kind"] for each in yaml.safe_load_all(first) if each]
    assert_installs(cluster, first, helm["valuesObject"])


def test_the_health_check_joins_argo_cds_other_settings(cluster, tools):
    cluster.kubectl("-n", "argocd", "create", "configmap", "argocd-cm", "--from-literal=admin.enabled=false")
    cluster.kubectl("-n", "argocd", "patch", "configmap", "argocd-cm", "--type=merge", "--patch-file", HEALTH_CHECK)
    assert set(cluster.get("-n", "argocd", "configmap/argocd-cm")["data"]) == {
        "admin.enabled",
        HEALTH_KEY,
        HEALTH_KEY.replace("Deployment", "Endpoint"),
    }


def test_nothing_is_healthy_before_the_operator_has_seen_it(cluster, namespace):
    edited = Resource(cluster, namespace, NO_PODS, "edited")
    edited.condition("Ready")
    with operator_down(cluster):
        edited.patch(speculation={"k": 2})
        new = Resource(cluster, namespace, NO_PODS, "new")
        for found in new.items("specdep"):
            assert (kstatus(found), argo(found)[0]) == ("InProgress", "Progressing")
        assert "timed out" in new.kubectl(
            "wait", "specdep/edited", "--for=condition=Ready", "--timeout=2s", check=False
        )
    new.kubectl("wait", "specdep", "--all", "--for=condition=Ready", "--timeout=90s")
    eventually(
        lambda: [(kstatus(each), argo(each)[0]) for each in new.items("specdep")] == [("Current", "Healthy")] * 2
    )
