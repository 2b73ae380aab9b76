"""What pods get for models in buckets and registries, and for a served name."""

import pytest

from specfleet_api.kube.labels import SERVED_NAME_ANNOTATION
from specfleet_operator.kube.names import MODEL_KEY, SETTINGS_ANNOTATION
from specfleet_store.weights.variables import CA_ENV, REGISTRY_AUTH_ENV
from tests.support.rendering import children, template

POOL = {"draft": {"model": "org/small", "pool": {}}}
LEARNING = {"draft": {"model": "org/small", "learning": {"store": {"url": "s3://bucket/drafts"}}}}


def settings(made):
    """The settings digest of each Deployment."""
    deployments = (child for child in made.values() if child["kind"] == "Deployment")
    return [each["spec"]["template"]["metadata"]["annotations"][SETTINGS_ANNOTATION] for each in deployments]


def keys_read(deployment, secret):
    variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"]
    sources = {each["name"]: each.get("valueFrom", {}).get("secretKeyRef", {}) for each in variables}
    return {name: source["key"] for name, source in sources.items() if source.get("name") == secret}


@pytest.mark.parametrize(
    ("spec", "stored"),
    [
        (POOL, ["7d2a71292205a66d", "fded13bcc3c74738"]),
        (LEARNING | {"storageSecret": "s3"}, ["ba19c3438eb1a3a8"]),
        (LEARNING | {"storageSecret": "s3", "runtime": "vLLM"}, ["71361647c0c6778a"]),
    ],
)
def test_running_pods_keep_their_stored_digests(spec, stored):
    assert settings(children(**spec)) == stored


def test_the_secret_reaches_the_pods_that_load_models_and_no_gateway():
    made = children(**POOL, gateway={}, storageSecret="store")
    wanted = {REGISTRY_AUTH_ENV: REGISTRY_AUTH_ENV, CA_ENV: "ca.crt", "AWS_ENDPOINT_URL": "AWS_ENDPOINT_URL"}
    for key in ("Deployment", "draft/Deployment"):
        assert keys_read(made[key], "store").items() >= wanted.items()
    assert not keys_read(made["gateway/Deployment"], "store")
    assert not set(settings(children(**POOL, storageSecret="other"))) & set(settings(made))


def test_no_pod_reads_a_pull_secret_that_is_named_as_the_storage_secret():
    """`engine.allowedPullSecrets` would not hold otherwise."""
    made = children(**POOL, storageSecret="pull")
    for key in ("Deployment", "draft/Deployment"):
        assert not {".dockerconfigjson", ".dockercfg"} & set(keys_read(made[key], "pull").values())


@pytest.mark.parametrize("runtime", ["Specfleet", "vLLM"])
def test_an_adapter_at_a_url_restarts_no_pod(runtime):
    def with_adapters(*adapters):
        return template(runtime=runtime, storageSecret="store", target={"model": "org/model", "adapters": adapters})

    assert with_adapters() == with_adapters({"name": "sql", "model": "oci://registry/sql"})


@pytest.mark.parametrize(
    ("runtime", "flags"),
    [("Specfleet", "--served-name=chat-large"), ("vLLM", "--served-model-name chat-large chat --")],
)
def test_the_served_name_reaches_the_engine_and_the_gateways(runtime, flags):
    target = {"model": "s3://bucket/v7"}
    made = children(runtime=runtime, target=target | {"servedName": "chat-large"})
    pod = made["Deployment"]["spec"]["template"]
    assert flags in " ".join(pod["spec"]["containers"][0]["args"])
    assert (
        pod["metadata"]["annotations"][SERVED_NAME_ANNOTATION] == made["ConfigMap"]["data"][MODEL_KEY] == "chat-large"
    )
    assert settings(made) != settings(children(runtime=runtime, target=target))


def test_a_stored_resource_with_an_unknown_scheme_is_still_rendered():
    assert template(target={"model": "gs://bucket/model"})["spec"]["containers"][0]["args"][-1] == "gs://bucket/model"


def test_a_models_size_is_not_read_from_its_bucket():
    def requests(model):
        return template(target={"model": model})["spec"]["containers"][0]["resources"]

    assert requests("s3://team-70b-fp8/chat-8b") == requests("org/chat-8b") != requests("org/chat-70b")
