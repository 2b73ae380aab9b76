apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "specfleet.labels" . | nindent 4 }}
spec:
  # There is no leader election, so two operators must never run at once.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "specfleet.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "specfleet.labels" . | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-operator
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          image: {{ .Values.operator.image | quote }}
          command: [specfleet, operator]
          args:
            - --host=0.0.0.0
            - --port=8080
            - {{ printf "--interval=%v" .Values.operator.interval | quote }}
            - {{ printf "--engine-image=%s" .Values.engine.image | quote }}
            {{- range .Values.engine.allowedImages }}
            - {{ printf "--allow-image=%s" . | quote }}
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
