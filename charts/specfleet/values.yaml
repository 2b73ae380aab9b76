operator:
  # The operator's image. A published chart names the published one; from a checkout, name your own build.
  image: specfleet-operator:0.2.0
  # Seconds between two passes over a resource.
  interval: 5
  # Operator pods. One leads, and the others stand by.
  replicas: 1
  # Seconds after which a standby replaces a silent leader.
  leaseDuration: 15
  # The only namespace to manage. Empty means all.
  watchNamespace: ""
  # The operator's container resources.
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 512Mi}
  # As in a pod's spec.
  imagePullSecrets: []
  # As in a pod's spec.
  nodeSelector: {}
  # As in a pod's spec.
  tolerations: []
  # As in a pod's spec.
  priorityClassName: ""
  # Further labels of the operator's pods, such as a service mesh's.
  podLabels: {}
  # Their annotations.
  podAnnotations: {}

engine:
  # The image for resources that name none. Running pods keep theirs until they next roll.
  image: specfleet-engine:0.2.0
  # What `spec.image` may name, such as `registry.example.com/ml/engine:*`.
  allowedImages: []
  # ServiceAccounts that engine pods may use.
  allowedServiceAccounts: []
  # Host paths that they may mount.
  allowedHostPaths: []
  # Further variables that `podTemplate` may set.
  allowedEnv: []
  # Further annotations that it may set.
  allowedAnnotations: []
  # Further labels that it may set.
  allowedLabels: []
  # Runtime classes that it may name, besides `nvidia`.
  allowedRuntimeClasses: []
  # Priority classes that it may name.
  allowedPriorityClasses: []
  # Image pull Secrets that it may name.
  allowedPullSecrets: []
  # ConfigMaps that engine pods may read.
  allowedConfigMaps: []
  # Claims that they may mount, besides those named for models or drafts.
  allowedClaims: []

endpoint:
  # Where a SpeculativeEndpoint may spill over to: `HOST`, which means its port 443, or `HOST:PORT`.
  allowedSpilloverHosts: []

vllm:
  # The image for resources with `runtime: vLLM` that name none. Running pods keep theirs until they next roll.
  image: vllm/vllm-openai:v0.36.0
  # The same, with `device: cpu`.
  cpuImage: vllm/vllm-openai-cpu:v0.36.0

crd:
  # Whether this release owns the CRDs. Only one may.
  install: true

alerts:
  # Whether the operator receives Alertmanager's alerts at `/alerts`.
  enabled: true
  # Your own Secret with the key `token`, in the release's namespace. If empty, the chart makes `RELEASE-alerts`.
  # Set it under Argo CD or `helm template`, which would make a new token at each render.
  tokenSecret: ""
  # How long an alert lasts unless Alertmanager repeats it.
  expiry: 15m

networkPolicy:
  # Whether only the peers in `from` may reach the operator. Egress stays open.
  enabled: false
  # NetworkPolicy peers, which must cover Prometheus and Alertmanager. An empty list admits nobody.
  from:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# Objects for the Prometheus operator and Grafana. See docs/how-to/monitor.md.
monitoring:
  # PodMonitors for the engines, gateways, endpoints, draft workers and operator.
  podMonitor: {enabled: false, labels: {}, interval: 15s}
  rules:
    # Whether to make a PrometheusRule.
    enabled: false
    # Its labels.
    labels: {}
    # The http(s) address of your copy of docs/runbook.md, for each alert to link to.
    runbookUrl: ""
    # The span of each rate. Keep it at four scrapes or more.
    window: 2m
    # An action is `scale-up`, `fallback`, `reduce-k` or `none`.
    alerts:
      # Acceptance is under the threshold.
      lowAcceptance: {enabled: true, for: 5m, severity: warning, threshold: 0.25, action: fallback}
      # Mean KV usage is over the threshold.
      kvNearFull: {enabled: true, for: 2m, severity: warning, threshold: 0.9, action: scale-up}
      # The mean replica preempts more requests a second than the threshold. Under vLLM, its `reduce-k` has no effect.
      preemptions: {enabled: true, for: 5m, severity: warning, threshold: 0.05, action: reduce-k}
      # The p99 time to first token is over the SLO.
      slowFirstToken: {enabled: true, for: 3m, severity: warning, action: scale-up}
      # The p99 time per output token is over the SLO.
      slowOutputTokens: {enabled: true, for: 3m, severity: warning, action: scale-up}
      # A GPU's memory use is over the threshold.
      gpuMemoryNearFull: {enabled: true, for: 5m, severity: warning, threshold: 0.97, action: none}
      # Eviction's share of a replica's time is over the threshold.
      slowCompaction: {enabled: true, for: 10m, severity: warning, threshold: 0.05}
      # Mean GPU utilisation is under the threshold.
      idleGpus: {enabled: true, for: 30m, severity: info, threshold: 0.05}
      # Replicas are wanted and none is ready.
      noReadyReplica: {enabled: true, for: 5m, severity: critical}
      # A deployment or an endpoint is `Stalled`.
      stalled: {enabled: true, for: 2m, severity: critical}
      # One is `Degraded` and not `Stalled`, as with a refused draft or a replica that finds no node.
      degraded: {enabled: true, for: 15m, severity: warning}
      # There is no leader, or passes are missing or failing.
      operatorStuck: {enabled: true, for: 3m, severity: critical}
      # Alerts with an action do not reach the operator. It needs `alertmanagerConfig`.
      alertsNotDelivered: {enabled: true, for: 10m, severity: warning}
  alertmanagerConfig:
    # Whether to make a route to the operator.
    enabled: false
    # Its labels.
    labels: {}
    # Where to make it, by default in the release's namespace. Each needs the token's Secret.
    namespaces: []
    # As in Alertmanager.
    groupWait: 5s
    # As in Alertmanager.
    groupInterval: 30s
    # Together with `groupInterval`, it must stay under `alerts.expiry`.
    repeatInterval: 1m
  # A ConfigMap with the label `grafana_dashboard: "1"`, for Grafana's sidecar.
  dashboard: {enabled: false, labels: {}}
