# values.yaml again, for `helm upgrade --reuse-values`, which withholds that file. A test keeps the two equal.
# It leaves out operator.resources, so that null still removes a request or a limit.
operator:
  image: specfleet-operator:0.2.0
  interval: 5
  replicas: 1
  leaseDuration: 15
  watchNamespace: ""
  imagePullSecrets: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}

engine:
  image: specfleet-engine:0.2.0
  allowedImages: []
  allowedServiceAccounts: []
  allowedHostPaths: []
  allowedEnv: []
  allowedAnnotations: []
  allowedLabels: []
  allowedRuntimeClasses: []
  allowedPriorityClasses: []
  allowedPullSecrets: []
  allowedConfigMaps: []
  allowedClaims: []

endpoint:
  allowedSpilloverHosts: []

vllm:
  image: vllm/vllm-openai:v0.36.0
  cpuImage: vllm/vllm-openai-cpu:v0.36.0

crd:
  install: true

alerts:
  enabled: true
  tokenSecret: ""
  expiry: 15m

networkPolicy:
  enabled: false
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  podMonitor: {enabled: false, labels: {}, interval: 15s}
  rules:
    enabled: false
    labels: {}
    runbookUrl: ""
    window: 2m
    alerts:
      lowAcceptance: {enabled: true, for: 5m, severity: warning, threshold: 0.25, action: fallback}
      kvNearFull: {enabled: true, for: 2m, severity: warning, threshold: 0.9, action: scale-up}
      preemptions: {enabled: true, for: 5m, severity: warning, threshold: 0.05, action: reduce-k}
      slowFirstToken: {enabled: true, for: 3m, severity: warning, action: scale-up}
      slowOutputTokens: {enabled: true, for: 3m, severity: warning, action: scale-up}
      gpuMemoryNearFull: {enabled: true, for: 5m, severity: warning, threshold: 0.97, action: none}
      slowCompaction: {enabled: true, for: 10m, severity: warning, threshold: 0.05}
      idleGpus: {enabled: true, for: 30m, severity: info, threshold: 0.05}
      noReadyReplica: {enabled: true, for: 5m, severity: critical}
      stalled: {enabled: true, for: 2m, severity: critical}
      degraded: {enabled: true, for: 15m, severity: warning}
      operatorStuck: {enabled: true, for: 3m, severity: critical}
      alertsNotDelivered: {enabled: true, for: 10m, severity: warning}
  alertmanagerConfig:
    enabled: false
    labels: {}
    namespaces: []
    groupWait: 5s
    groupInterval: 30s
    repeatInterval: 1m
  dashboard: {enabled: false, labels: {}}
