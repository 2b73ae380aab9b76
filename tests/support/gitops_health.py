"""What Flux and Argo CD make of a resource."""

import yaml
from lupa.lua51 import LuaRuntime

from specfleet_api.resource import GROUP, KIND
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples" / "gitops"
HEALTH_CHECK = EXAMPLES / "argocd" / "health-check.yaml"
HEALTH_KEY = f"resource.customizations.health.{GROUP}_{KIND}"


def kstatus(resource):
    """The rules for a custom resource in fluxcd/cli-utils, pkg/kstatus/status, in their order."""
    metadata = resource["metadata"]
    status = resource.get("status", {})
    conditions = [(each["type"], each["status"]) for each in status.get("conditions", [])]
    if metadata.get("deletionTimestamp"):
        return "Terminating"
    if status.get("observedGeneration", metadata["generation"]) != metadata["generation"]:
        return "InProgress"
    for condition in conditions:
        if verdict := {("Reconciling", "True"): "InProgress", ("Stalled", "True"): "Failed"}.get(condition):
            return verdict
    return "Current" if dict(conditions).get("Ready", "True") == "True" else "InProgress"


def argo(resource):
    """Runs the health check as Argo CD does: in Lua 5.1, without the string, math and io libraries."""
    lua = LuaRuntime()
    lua.execute("getmetatable('').__index = nil; string, math, io, os, debug, coroutine, python = nil")
    lua.globals().obj = lua.table_from(resource, recursive=True)
    key = HEALTH_KEY.replace(KIND, resource.get("kind", KIND))
    health = lua.execute(yaml.safe_load(HEALTH_CHECK.read_text())["data"][key])
    return health.status, health.message
