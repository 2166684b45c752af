{{- with .Values.ingress }}
{{- if .host }}
{{- $it := list $ "orchestrator" }}
{{- $forNginx := dict
  "nginx.ingress.kubernetes.io/backend-protocol" (ternary "GRPC" "GRPCS" $.Values.tls.insecure)
  "nginx.ingress.kubernetes.io/proxy-body-size" "64m" }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "bedkeeper.metadata" $it | nindent 2 }}
  annotations: {{ toJson (merge (dict) (.annotations | default dict) $forNginx) }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  tls:
    - hosts: [{{ .host | quote }}]
      secretName: {{ required "Set ingress.tlsSecretName: tokens must not cross the network in the clear." .tlsSecretName | quote }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "bedkeeper.name" $it }}
                port: {name: api}
{{- end }}
{{- end }}
