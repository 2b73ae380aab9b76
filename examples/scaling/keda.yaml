# The same target as hpa.yaml, through KEDA, which queries Prometheus itself.
# Set serverAddress, and the namespace in the query.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
spec:
  scaleTargetRef: {apiVersion: specfleet.dev/v1alpha1, kind: SpeculativeDeployment, name: chat}
  # Never 0: the metric comes from the replicas, so nothing would wake the first one.
  minReplicaCount: 1
  maxReplicaCount: 4
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: >-
          sum(vllm:num_requests_running{namespace="default", speculativedeployment="chat", canary=""}
          + vllm:num_requests_waiting{namespace="default", speculativedeployment="chat", canary=""})
        threshold: "24"
        # A missing metric is an error, which holds the replicas. By default it would count as no load.
        ignoreNullValues: "false"
