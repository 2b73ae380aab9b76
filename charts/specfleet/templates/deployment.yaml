{{- include "specfleet.defaults" . -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  {{- if gt (int .Values.operator.replicas) 1 }}
  # A standby counts as ready, so a rollout never waits for the Lease.
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- else }}
  # A single operator stops before its successor starts, so a rollout needs no room for a second pod.
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {{- include "specfleet.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "specfleet.labels" . | fromYaml) .Values.operator.podLabels | toYaml | nindent 8 }}
      {{- /* With a mesh's sidecar in the pod, `kubectl logs` would otherwise pick that. */}}
      {{- $annotations := dict "kubectl.kubernetes.io/default-container" "operator" }}
      annotations: {{- merge dict .Values.operator.podAnnotations $annotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
      {{- with get $.Values.operator $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "specfleet.labels" . | nindent 14 }}
      # No user is named: the image has one, and OpenShift refuses any but the one that it assigns.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ .Values.operator.image | quote }}
          command: [specfleet, operator]
          args:
            - --host=0.0.0.0  # every address, IPv6 ones too
            - --port=8080
            - {{ printf "--interval=%v" .Values.operator.interval | quote }}
            - {{ printf "--engine-image=%s" .Values.engine.image | quote }}
            - {{ printf "--vllm-image=%s" .Values.vllm.image | quote }}
            - {{ printf "--vllm-cpu-image=%s" .Values.vllm.cpuImage | quote }}
            {{- range .Values.engine.allowedImages }}
            - {{ printf "--allow-image=%s" . | quote }}
            {{- end }}
          env:
            - name: SPECFLEET_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: SPECFLEET_LEASE, value: {{ printf "%s/%s-operator" .Release.Namespace .Release.Name | quote }}}
            - {name: SPECFLEET_LEASE_DURATION, value: {{ .Values.operator.leaseDuration | quote }}}
            {{- with .Values.operator.watchNamespace }}
            - {name: SPECFLEET_NAMESPACE, value: {{ . | quote }}}
            {{- end }}
            {{- if .Values.alerts.enabled }}
            - {name: SPECFLEET_ALERT_SECRET, value: {{ printf "%s/%s" .Release.Namespace (include "specfleet.alertSecret" .) | quote }}}
            - {name: SPECFLEET_ALERT_EXPIRY, value: {{ .Values.alerts.expiry | quote }}}
            {{- end }}
            {{- range $name, $patterns := dict
              "SERVICE_ACCOUNT" .Values.engine.allowedServiceAccounts
              "HOST_PATH" .Values.engine.allowedHostPaths
              "ENV" .Values.engine.allowedEnv
              "ANNOTATION" .Values.engine.allowedAnnotations
              "LABEL" .Values.engine.allowedLabels
              "RUNTIME_CLASS" .Values.engine.allowedRuntimeClasses
              "PRIORITY_CLASS" .Values.engine.allowedPriorityClasses
              "PULL_SECRET" .Values.engine.allowedPullSecrets
              "CONFIG_MAP" .Values.engine.allowedConfigMaps
              "CLAIM" .Values.engine.allowedClaims
              "SPILLOVER_HOST" .Values.endpoint.allowedSpilloverHosts
            }}
            {{- with $patterns }}
            - {name: SPECFLEET_ALLOW_{{ $name }}, value: {{ join " " . | quote }}}
            {{- end }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /livez, port: 8080}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: 8080}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
