{{ include "reweigh.pods" (dict "root" . "component" "worker" "values" .Values.workers "command" "run" "port" 8000) }}
