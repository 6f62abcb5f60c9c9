apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "reweigh.name" . }}
  labels: {{- include "reweigh.labels" . | nindent 4 }}
data: {{- merge (dict "reweigh.toml" .Values.config) .Values.files | toYaml | nindent 2 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "reweigh.name" . }}
  labels: {{- include "reweigh.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
