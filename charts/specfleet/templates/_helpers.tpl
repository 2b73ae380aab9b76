{{- define "specfleet.labels" -}}
app.kubernetes.io/name: specfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}
