{{- $name := include "reweigh.name" . }}
{{- $labels := include "reweigh.labels" . | fromYaml }}
{{- with .Values.monitoring.podMonitor }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ merge (dict) .labels $labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "reweigh.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ .interval }}
      relabelings:
        # The alerts and the dashboard expect a job for each ensemble's workers, and another for its servers.
        - {action: replace, targetLabel: job, replacement: "reweigh/{{ $.Release.Namespace }}/{{ $.Release.Name }}"}
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component, job]
          regex: serve;(.*)
          targetLabel: job
          replacement: ${1}-serve
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
{{- end }}{{ end }}
{{- with .Values.monitoring.prometheusRule }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ merge (dict) .labels $labels | toJson }}
spec: {{- $.Files.Get "files/alerts.yml" | nindent 2 }}
{{- end }}{{ end }}
{{- with .Values.monitoring.grafanaDashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{ merge (dict) .labels $labels | toJson }}
data:
  reweigh.json: {{ $.Files.Get "files/dashboard.json" | toJson }}
{{- end }}{{ end }}
