{{- if .Values.serve.enabled }}
{{ include "reweigh.pods" (dict "root" . "component" "serve" "values" .Values.serve "command" "serve" "port" 8080) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "reweigh.name" . }}-serve
  labels: {{- include "reweigh.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serve.service.annotations }}
spec:
  type: {{ .Values.serve.service.type }}
  selector:
    {{- include "reweigh.selector" . | nindent 4 }}
    app.kubernetes.io/component: serve
  ports:
    - {name: http, port: {{ .Values.serve.service.port }}, targetPort: http}
{{- if not .Values.serve.tokenSecret }}
{{- $name := include "reweigh.tokenSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "reweigh.labels" . | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
{{- end }}
