{{- include "specfleet.defaults" . -}}
{{- $watched := .Values.operator.watchNamespace }}
{{- $role := $watched | empty | ternary "ClusterRole" "Role" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
---
# It deletes only its trainer Job, and a Deployment that is no longer wanted, such as a gateway's or a trial's.
# The garbage collector does the rest.
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}
metadata:
  name: {{ .Release.Name }}-operator
  {{- with $watched }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
rules:
  - apiGroups: [specfleet.dev]
    resources: [speculativedeployments]
    verbs: [get, list, watch]
  - apiGroups: [specfleet.dev]
    resources: [speculativeendpoints]
    verbs: [get, list]
  - apiGroups: [specfleet.dev]
    resources: [speculativedeployments/status, speculativeendpoints/status]
    verbs: [patch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, delete]
  # Engines do without a learning store whose claim would keep them from starting.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [services, configmaps]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [secrets, serviceaccounts]
    verbs: [get, create, patch]
  # For gateways and endpoints. Kubernetes lets the operator grant only rights that it has itself.
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, create, patch]
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [list, create, patch]
  # A pod is patched for its deletion cost, which picks the replica that a scale-down removes, and to open its gate.
  # An endpoint's is patched to make the kubelet refresh its Secrets.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  # A namespace says whether admission chooses its pods' user ids, as on OpenShift.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: {{ .Release.Name }}-operator
  {{- with $watched }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $role }}
  name: {{ .Release.Name }}-operator
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}-operator
    namespace: {{ .Release.Namespace | quote }}
---
# In its own namespace: the Lease, the leader's label and the alert tokens.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-operator-self
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ .Release.Name }}-operator]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- if .Values.alerts.enabled }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "specfleet.alertSecret" . | quote }}]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-operator-self
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ .Release.Name }}-operator-self
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}-operator
    namespace: {{ .Release.Namespace | quote }}
