{{- include "specfleet.defaults" . -}}
{{- if .Values.monitoring.podMonitor.enabled }}
{{- $set := .Values.monitoring.podMonitor }}
{{- range $component := list "engine" "gateway" "draft" "endpoint" }}
{{- $owner := eq $component "endpoint" | ternary "endpoint" "deployment" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-{{ $component }}s
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "specfleet.monitoring.labels" (list $ $set.labels) | nindent 4 }}
spec:
  {{- with $.Values.operator.watchNamespace }}
  namespaceSelector: {matchNames: [{{ . | quote }}]}
  {{- else }}
  namespaceSelector: {any: true}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/component: {{ $component }}}
    matchExpressions:
      - {key: specfleet.dev/{{ $owner }}, operator: Exists}
  podMetricsEndpoints:
    # Without honorLabels, so that a pod cannot raise an alert in the name of another namespace.
    - port: {{ eq $component "endpoint" | ternary "admin" "http" }}
      interval: {{ $set.interval }}
      followRedirects: false
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_specfleet_dev_{{ $owner }}]
          targetLabel: speculative{{ $owner }}
        {{- if eq $component "engine" }}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_specfleet_dev_canary]
          targetLabel: canary
        {{- end }}
---
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.monitoring.labels" (list . $set.labels) | nindent 4 }}
spec:
  namespaceSelector: {matchNames: [{{ .Release.Namespace | quote }}]}
  selector:
    matchLabels: {{- include "specfleet.labels" . | nindent 6 }}
  podMetricsEndpoints:
    # A series about a resource keeps that resource's namespace, in place of the operator's.
    - port: http
      interval: {{ $set.interval }}
      followRedirects: false
      honorLabels: true
{{- end }}
