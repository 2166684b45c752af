{{- range $name, $own := .Values.services }}
{{- if or (ne $name "board") $own.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "bedkeeper.metadata" (list $ $name) | nindent 2 }}
  annotations: {{ toJson ($own.serviceAnnotations | default dict) }}
spec:
  type: {{ $own.serviceType | default "ClusterIP" }}
  selector: {{- include "bedkeeper.selector" (list $ $name) | nindent 4 }}
  ports:
    - {name: api, port: 7400, targetPort: api}
{{- end }}
{{- end }}
