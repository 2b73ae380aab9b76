{{- include "specfleet.defaults" . -}}
{{- /* A release for one namespace may lack cluster-wide rights. The release that owns the CRDs covers it. */ -}}
{{- if or .Values.crd.install (not .Values.operator.watchNamespace) }}
# An endpoint lets its tenants past its members' own API keys. So only someone who could change those keys may let in
# a further key, or select other members.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-endpoint-authors
  labels: {{- include "specfleet.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [specfleet.dev]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [speculativeendpoints]
  variables:
    - name: keys
      expression: object.spec.?tenants.orValue([]).map(tenant, tenant.apiKeySecret)
    - name: grantsNothingNew
      expression: >-
        size(variables.keys) == 0 || (oldObject != null && object.spec.selector == oldObject.spec.selector
        && sets.contains(oldObject.spec.?tenants.orValue([]).map(tenant, tenant.apiKeySecret), variables.keys))
    - name: deployments
      expression: authorizer.group('specfleet.dev').resource('speculativedeployments').namespace(request.namespace)
  validations:
    - expression: >-
        variables.grantsNothingNew || ['patch', 'update'].exists(verb, variables.deployments.check(verb).allowed())
      reason: Forbidden
      message: >-
        an endpoint's tenants pass its members' API keys, so a new tenant or selector needs the right to patch
        speculativedeployments in this namespace
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .Release.Name }}-endpoint-authors
  labels: {{- include "specfleet.labels" . | nindent 4 }}
spec:
  policyName: {{ .Release.Name }}-endpoint-authors
  validationActions: [Deny]
{{- end }}
