# A patch for Argo CD's own ConfigMap. Merge it in, since applying it could drop your other settings:
#   kubectl -n argocd patch configmap argocd-cm --type=merge --patch-file examples/gitops/argocd/health-check.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.specfleet.dev_SpeculativeDeployment: &check |
    -- The status follows kstatus. Argo CD gives this script no string library.
    local status = obj.status or {}
    if status.observedGeneration ~= obj.metadata.generation then
      return {status = "Progressing", message = "the operator has not yet seen this spec"}
    end

    local conditions = {}
    for _, condition in ipairs(status.conditions or {}) do
      conditions[condition.type] = condition
    end
    local function holds(kind)
      return conditions[kind] ~= nil and conditions[kind].status == "True"
    end
    local function verdict(health, kind)
      local condition = conditions[kind] or {reason = "Pending"}
      return {status = health, message = condition.reason .. ": " .. (condition.message or "")}
    end

    if holds("Stalled") then
      return verdict("Degraded", "Stalled")
    elseif obj.spec.control == "Paused" then
      return verdict("Suspended", "Reconciling")
    elseif holds("Reconciling") then
      return verdict("Progressing", "Reconciling")
    elseif holds("Ready") then
      return verdict("Healthy", "Ready")
    end
    return verdict("Progressing", "Ready")
  resource.customizations.health.specfleet.dev_SpeculativeEndpoint: *check
