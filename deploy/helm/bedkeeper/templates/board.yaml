{{- $it := list $ "board" }}
{{- if .Values.services.board.enabled }}
{{- $probe := dict "httpGet" (dict "path" "/healthz" "port" 7400 "scheme" (ternary "HTTP" "HTTPS" .Values.tls.insecure)) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "bedkeeper.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "bedkeeper.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "bedkeeper.selector" $it | nindent 8 }}
    spec:
      {{- include "bedkeeper.pod" $ | nindent 6 }}
      containers:
        - name: board
          {{- include "bedkeeper.container" $ | nindent 10 }}
          args: [serve, board]
          ports:
            - {name: api, containerPort: 7400}
          env:
            {{- include "bedkeeper.listening" $ | nindent 12 }}
            - {name: BEDKEEPER_ADDRESS, value: {{ include "bedkeeper.address" (list $ "orchestrator") | quote }}}
          readinessProbe: {{ toJson $probe }}
          livenessProbe: {{ toJson (merge (dict "timeoutSeconds" 5 "failureThreshold" 6) $probe) }}
          resources: {{ toJson (.Values.services.board.resources | default .Values.resources) }}
      {{- if not .Values.tls.insecure }}
          volumeMounts:
            - {name: tls, mountPath: /run/tls, readOnly: true}
      volumes:
        - {name: tls, secret: {secretName: {{ .Values.tls.secretName | quote }}}}
      {{- end }}
{{- end }}
