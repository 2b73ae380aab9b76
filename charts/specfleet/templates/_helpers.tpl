{{- define "specfleet.labels" -}}
app.kubernetes.io/name: specfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{- define "specfleet.alertSecret" -}}
{{ .Values.alerts.tokenSecret | default (printf "%s-alerts" .Release.Name) }}
{{- end }}

{{/* A Service's name must start with a letter and have no dot. A release's need not. */}}
{{- define "specfleet.service" -}}
{{- if regexMatch "^[a-z][^.]*$" .Release.Name -}}
{{ .Release.Name }}-operator
{{- else -}}
specfleet-{{ .Release.Name | replace "." "-" | trunc 35 }}-{{ sha256sum .Release.Name | trunc 8 }}-operator
{{- end -}}
{{- end }}

{{/*
Gives each missing value its default, in place: under --reuse-values, .Values has only what the older chart knew.
Each template starts with this but the generated CRDs, which Helm renders after those in monitoring/.
*/}}
{{- define "specfleet.defaults" -}}
{{- include "specfleet.fill" (list .Values (.Files.Get "defaults.yaml" | fromYaml)) -}}
{{- end }}

{{/* Not `merge`, which would overwrite false, 0 and an empty list. */}}
{{- define "specfleet.fill" -}}
{{- $values := index . 0 -}}
{{- range $key, $default := index . 1 -}}
{{- if kindIs "invalid" (index $values $key) -}}
{{- $_ := set $values $key $default -}}
{{- else if kindIs "map" $default -}}
{{- include "specfleet.fill" (list (index $values $key) $default) -}}
{{- end -}}
{{- end -}}
{{- end }}
