{{/* Short enough that a StatefulSet's name, with its suffix and a revision's hash, fits in a label. */}}
{{- define "reweigh.name" -}}
{{- contains "reweigh" .Release.Name | ternary .Release.Name (printf "%s-reweigh" .Release.Name) | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{- define "reweigh.selector" -}}
app.kubernetes.io/name: reweigh
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reweigh.labels" -}}
{{ include "reweigh.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "reweigh.tokenSecret" -}}
{{- .Values.serve.tokenSecret | default (printf "%s-token" (include "reweigh.name" .)) -}}
{{- end }}

{{- define "reweigh.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}
