{{- include "specfleet.defaults" . -}}
{{- if .Values.monitoring.rules.enabled }}
{{- $rules := .Values.monitoring.rules }}
{{- $alerts := $rules.alerts }}
{{- $by := "(namespace, speculativedeployment)" }}
{{- $scope := `speculativedeployment!=""` }}
{{- with .Values.operator.watchNamespace }}{{ $scope = printf `namespace=%q, %s` . $scope }}{{ end }}
{{- /* What a canary measures must not move the K or the replicas of the revision that serves. */}}
{{- $ours := printf `{%s, canary=""}` $scope }}
{{- $lately := printf "%s[%s]" $ours $rules.window }}
{{- /* A pod's name is DEPLOYMENT-HASH-, cut to 58 characters, and five random ones. */}}
{{- $pods := print (print .Release.Name "-operator-" | trunc 58 | regexQuoteMeta) "([^-]+-)?[^-]+" }}
{{- $operator := printf `namespace=%q, pod=~%q` .Release.Namespace $pods }}
{{- $who := "{{ $labels.namespace }}/{{ $labels.speculativedeployment }}" }}
{{- $share := "{{ $value | humanizePercentage }}" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "specfleet.monitoring.labels" (list . $rules.labels) | nindent 4 }}
spec:
  groups:
    - name: specfleet
      rules:
        {{- with $set := $alerts.lowAcceptance }}{{ if .enabled }}
        # It starts only while the draft is in use, so it never prolongs a fallback that the operator chose. Once it
        # fires, the probe's few trials hold it or end it. With no trials the rate is unknown, which also ends it.
        # A rate that the resource's fallbackBelow accepts is not low.
        - expr: |
            sum by {{ $by }} (rate(specfleet_speculation_hits_total{{ $lately }}))
              / sum by {{ $by }} (rate(specfleet_speculation_trials_total{{ $lately }})) < {{ .threshold }}
              < max by {{ $by }} (last_over_time(specfleet_deployment_fallback_below{{ $lately }}))
            and on {{ $by }} (
              sum by {{ $by }} (increase(specfleet_speculation_trials_total{{ $lately }})) >= 200
                and max by {{ $by }} (specfleet_speculation_k{{ $ours }}) > 0
              or ALERTS{alertname="SpecfleetLowAcceptance", alertstate="firing"}
            )
          {{- $summary := print "The draft of " $who " is right " $share " of the time." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetLowAcceptance" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.kvNearFull }}{{ if .enabled }}
        - expr: avg by {{ $by }} (avg_over_time(vllm:kv_cache_usage_perc{{ $lately }}) and vllm:kv_cache_usage_perc) > {{ .threshold }}
          {{- $summary := print "Requests hold " $share " of the KV pools of " $who "." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetKVNearFull" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.preemptions }}{{ if .enabled }}
        - expr: avg by {{ $by }} (rate(vllm:num_preemptions_total{{ $lately }})) > {{ .threshold }}
          {{- $summary := print "A replica of " $who ` preempts {{ $value | printf "%.2f" }} requests a second, on average.` }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetPreemptions" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- range list
          (dict "name" "SpecfleetSlowFirstToken" "set" $alerts.slowFirstToken "objective" "time_to_first_token" "metric" "vllm:time_to_first_token_seconds")
          (dict "name" "SpecfleetSlowOutputTokens" "set" $alerts.slowOutputTokens "objective" "time_per_output_token" "metric" "vllm:request_time_per_output_token_seconds")
        }}{{ if .set.enabled }}
        # The lower edge of the p99's bucket, since an interpolated p99 can be over an SLO that every request meets.
        # The comparison leaves a histogram with one sample, in that bucket.
        - expr: |
            histogram_quantile(1e-9,
              sum by (namespace, speculativedeployment, le) (rate({{ .metric }}_bucket{{ $lately }}))
                >= bool on {{ $by }} group_left ()
              0.99 * sum by {{ $by }} (rate({{ .metric }}_count{{ $lately }}))
            ) >= max by {{ $by }} (specfleet_deployment_slo_seconds{objective="{{ .objective }}"})
            and sum by {{ $by }} (increase({{ .metric }}_count{{ $lately }})) >= 10
          {{- $summary := print "The p99 " (replace "_" " " .objective) " of " $who " is over {{ $value | humanizeDuration }}, and misses its SLO." }}
          {{- include "specfleet.monitoring.alert" (dict "name" .name "summary" $summary "set" .set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.gpuMemoryNearFull }}{{ if .enabled }}
        - expr: |
            max by {{ $by }} (
              {{- include "specfleet.monitoring.gpu" (list "DCGM_FI_DEV_FB_USED / (DCGM_FI_DEV_FB_USED + DCGM_FI_DEV_FB_FREE)" $ours) | nindent 14 }}
            ) > {{ .threshold }}
          {{- $summary := print "A GPU of " $who " has " $share " of its memory in use." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetGPUMemoryNearFull" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.slowCompaction }}{{ if .enabled }}
        - expr: max by {{ $by }} (rate(specfleet_kv_compaction_seconds_total{{ $lately }})) > {{ .threshold }}
          {{- $summary := print "A replica of " $who " spends " $share " of its time in evicting tokens." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetSlowCompaction" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.idleGpus }}{{ if .enabled }}
        # Idle GPUs are a reason to scale in, so this alert takes no action.
        - expr: |
            avg by {{ $by }} (
              {{- include "specfleet.monitoring.gpu" (list (printf "avg_over_time(DCGM_FI_DEV_GPU_UTIL[%s]) / 100" $rules.window) $ours) | nindent 14 }}
            ) < {{ .threshold }}
          {{- $summary := print "The GPUs of " $who " are busy " $share " of the time. Fewer replicas may do." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetIdleGPUs" "summary" $summary "set" (omit $set "action") "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.noReadyReplica }}{{ if .enabled }}
        - expr: |
            max by {{ $by }} (specfleet_deployment_ready_replicas{{ $ours }}) == 0
            and max by {{ $by }} (specfleet_deployment_desired_replicas) > 0
          {{- $summary := print $who " has no replica that can serve." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetNoReadyReplica" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- $stalled := printf `max by %s (specfleet_deployment_condition{%s, condition="Stalled"}) == 1` $by $scope }}
        {{- /* The reason is looked up, since as a label it would start `for` again whenever it changed. */}}
        {{- $lookup := `specfleet_deployment_condition{namespace='%s', speculativedeployment='%s', condition='Degraded'} == 1` }}
        {{- $reason := print `{{ with printf "` $lookup `" $labels.namespace $labels.speculativedeployment | query }}: {{ . | first | label "reason" }}{{ end }}` }}
        {{- with $set := $alerts.stalled }}{{ if .enabled }}
        - expr: {{ $stalled }}
          {{- $summary := print $who " is stalled" $reason "." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetStalled" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.degraded }}{{ if .enabled }}
        - expr: |
            max by {{ $by }} (specfleet_deployment_condition{ {{- $scope }}, condition="Degraded"}) == 1
            unless {{ $stalled }}
          {{- $summary := print $who " falls short of its spec" $reason "." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetDegraded" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- $endpoints := replace "speculativedeployment" "speculativeendpoint" $scope }}
        {{- $endpoint := "The endpoint {{ $labels.namespace }}/{{ $labels.speculativeendpoint }}" }}
        {{- $reason = $reason | replace "speculativedeployment" "speculativeendpoint" | replace "_deployment_" "_endpoint_" }}
        {{- $stalled = printf `max by (namespace, speculativeendpoint) (specfleet_endpoint_condition{%s, condition="Stalled"}) == 1` $endpoints }}
        {{- with $set := $alerts.stalled }}{{ if .enabled }}
        - expr: {{ $stalled }}
          {{- $summary := print $endpoint " is stalled" $reason "." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetEndpointStalled" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.degraded }}{{ if .enabled }}
        - expr: |
            max by (namespace, speculativeendpoint) (specfleet_endpoint_condition{ {{- $endpoints }}, condition="Degraded"}) == 1
            unless {{ $stalled }}
          {{- $summary := print $endpoint " falls short of its spec" $reason "." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetEndpointDegraded" "summary" $summary "set" $set "rules" $rules) | nindent 10 }}
        {{- end }}{{ end }}

        {{- with $set := $alerts.operatorStuck }}{{ if .enabled }}
        - expr: |
            max(specfleet_operator_oldest_pass_age_seconds{ {{- $operator -}} }) > {{ maxf 60 (mulf 3 $.Values.operator.interval) }}
            or absent(specfleet_operator_leader{ {{- $operator -}} } == 1)
            or (
              sum(rate(specfleet_operator_passes_total{ {{- $operator }}, result="error"}[{{ $rules.window }}])) > 0
              unless sum(rate(specfleet_operator_passes_total{ {{- $operator }}, result="ok"}[{{ $rules.window }}])) > 0
            )
          {{- $summary := print "The operator " $.Release.Name " has no leader, has left a resource without a pass, or fails every pass." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetOperatorStuck" "summary" $summary "set" $set "rules" $rules "namespace" $.Release.Namespace) | nindent 10 }}
        {{- end }}{{ end }}

        {{- $route := .Values.monitoring.alertmanagerConfig }}
        {{- with $set := $alerts.alertsNotDelivered }}{{ if and .enabled $route.enabled }}
        {{- $accepted := printf `specfleet_operator_alert_requests_total{%s, code="200"}` $operator }}
        {{- $span := mul 2 (add (include "specfleet.monitoring.seconds" $route.repeatInterval) (include "specfleet.monitoring.seconds" $route.groupInterval)) }}
        - expr: |
            count(ALERTS{alertstate="firing", specfleet_action!="", {{ $scope }}})
            unless sum(increase({{ $accepted }}[{{ $span }}s])) > 0
          {{- $summary := print "Alerts with an action are firing, and the operator " $.Release.Name " has accepted none." }}
          {{- include "specfleet.monitoring.alert" (dict "name" "SpecfleetAlertsNotDelivered" "summary" $summary "set" $set "rules" $rules "namespace" $.Release.Namespace) | nindent 10 }}
        {{- end }}{{ end }}
{{- end }}
