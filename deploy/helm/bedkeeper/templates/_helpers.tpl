{{/* Short enough for the longest service's name to fit into 63 characters. */}}
{{- define "bedkeeper.prefix" -}}
{{ .Release.Name | trunc 47 | trimSuffix "-" }}
{{- end }}

{{/* These take (list $ SERVICE). */}}
{{- define "bedkeeper.name" -}}
{{ include "bedkeeper.prefix" (first .) }}-{{ last . }}
{{- end }}

{{- define "bedkeeper.address" -}}
{{ include "bedkeeper.name" . }}.{{ (first .).Release.Namespace }}.svc:7400
{{- end }}

{{- define "bedkeeper.selector" -}}
app.kubernetes.io/name: bedkeeper
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "bedkeeper.metadata" -}}
name: {{ include "bedkeeper.name" . }}
labels:
  {{- include "bedkeeper.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* The rest take $. */}}
{{- define "bedkeeper.pod" -}}
automountServiceAccountToken: false
# Otherwise a Service named bedkeeper-leases would set BEDKEEPER_LEASES_* variables.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "bedkeeper.container" -}}
image: {{ printf "%s:%s" (required "Set image.repository to where you have pushed the image." .Values.image.repository) (toString (.Values.image.tag | default .Chart.AppVersion)) | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "bedkeeper.listening" -}}
- {name: BEDKEEPER_LISTEN, value: "0.0.0.0:7400"}
{{- if .Values.tls.insecure }}
- {name: BEDKEEPER_INSECURE, value: "true"}
{{- else }}
- {name: BEDKEEPER_TLS_CERT, value: /run/tls/tls.crt}
- {name: BEDKEEPER_TLS_KEY, value: /run/tls/tls.key}
- {name: BEDKEEPER_CA, value: /run/tls/ca.crt}
{{- end }}
{{- end }}

{{- define "bedkeeper.databaseUrl" -}}
- name: BEDKEEPER_DATABASE_URL
  valueFrom:
    secretKeyRef: {name: {{ .Values.database.secretName | quote }}, key: url}
{{- end }}
