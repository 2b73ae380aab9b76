"""An endpoint whose spec cannot be read, which the CRD of the operator's own release never lets in."""

import pytest

from specfleet_operator.causes import Stall
from specfleet_operator.controller.endpoint_reconcile import EndpointReconciler
from specfleet_operator.observe.endpoint_snapshot import Children
from specfleet_operator.render.endpoint import config_secret
from specfleet_operator.render.endpoint_config import live_config
from specfleet_operator.validation.allowlist import Allowlist
from tests.support.endpoint_passes import built, endpoint, key_secrets, observation, tenants


class Server:
    def __init__(self, resource, config):
        self.resource = resource.to_manifest()
        self.secret = config_secret(resource.metadata, config)
        self.secret["metadata"]["uid"] = "secret"

    async def get(self, kind, *_):
        return self.secret if kind == "Secret" else self.resource

    async def apply(self, manifest, force):
        self.secret = manifest
        return manifest


@pytest.mark.parametrize("spec", [{}, {"tenants": tenants("web")}])
async def test_a_spec_that_cannot_be_read_lets_nobody_in(spec):
    resource = endpoint(**spec)
    server = Server(resource, built(resource, observation(secrets=key_secrets(web=b"w"))).config)
    server.resource["spec"]["holdTimeout"] = "1d"
    reconciler = EndpointReconciler(
        server, None, image="engine", allowlist=Allowlist(), pod_timeout_s=1, fleet_of=None, wake=None
    )
    with pytest.raises(Stall, match=r"spec\.holdTimeout"):
        await reconciler.reconcile(await reconciler.cache.read("team", "llm", None))
    config = live_config(Children({"endpoint/Secret": server.secret}))
    assert (config.tenants, config.allow_anonymous, len(config.deployments)) == ((), False, 1)
