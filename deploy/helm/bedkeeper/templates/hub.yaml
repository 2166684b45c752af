{{- $hub := list "orchestrator" "identity" "inventory" "leases" "dispatch" "gateway-adapter" }}
{{- range $name := $hub }}
{{- $it := list $ $name }}
{{- $own := index $.Values.services $name | default dict }}
{{- $isAdapter := eq $name "gateway-adapter" }}
{{- $hasFiles := and (eq $name "dispatch") (or $.Values.jobFiles.storageClass $.Values.jobFiles.existingClaim) }}
{{- $filesClaim := $.Values.jobFiles.existingClaim | default (include "bedkeeper.name" (list $ "job-files")) }}
{{- $signsIn := and (eq $name "identity") $.Values.signInSecretName }}
{{- $needsToken := ne $name "identity" }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "bedkeeper.metadata" $it | nindent 2 }}
spec:
  replicas: {{ dig "replicas" $.Values.replicas $own }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "bedkeeper.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "bedkeeper.selector" $it | nindent 8 }}
    spec:
      {{- include "bedkeeper.pod" $ | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "bedkeeper.selector" $it | nindent 14 }}
      {{- if $needsToken }}
      initContainers:
        - name: token
          {{- include "bedkeeper.container" $ | nindent 10 }}
          args: [service-token, {{ $name }}, --into, /run/tokens]
          env: {{- include "bedkeeper.databaseUrl" $ | nindent 12 }}
          resources: {{ toJson ($own.resources | default $.Values.resources) }}
          volumeMounts:
            - {name: tokens, mountPath: /run/tokens}
            - {name: database, mountPath: /run/database, readOnly: true}
      {{- end }}
      containers:
        - name: {{ $name }}
          {{- include "bedkeeper.container" $ | nindent 10 }}
          args: [serve, {{ $name }}]
          ports:
            - {name: api, containerPort: 7400}
            - {name: health, containerPort: 7480}
            - {name: metrics, containerPort: 7490}
          env:
            {{- include "bedkeeper.listening" $ | nindent 12 }}
            - {name: BEDKEEPER_HEALTH_LISTEN, value: "0.0.0.0:7480"}
            - {name: BEDKEEPER_METRICS_LISTEN, value: "0.0.0.0:7490"}
            - {name: BEDKEEPER_ORCHESTRATOR_ADDRESS, value: {{ include "bedkeeper.address" (list $ "orchestrator") | quote }}}
            {{- range $peer := rest $hub }}
            {{- $word := $peer | upper | replace "-" "_" }}
            - {name: BEDKEEPER_{{ $word }}_ADDRESS, value: {{ include "bedkeeper.address" (list $ $peer) | quote }}}
            {{- with and (eq $name "orchestrator") (dig $peer "advertise" "" $.Values.services) }}
            - {name: BEDKEEPER_ADVERTISE_{{ $word }}, value: {{ . | quote }}}
            {{- end }}
            {{- end }}
            {{- if $needsToken }}
            - {name: BEDKEEPER_SERVICE_TOKEN_FILE, value: /run/tokens/{{ $name }}/token}
            {{- end }}
            {{- if $signsIn }}
            - {name: BEDKEEPER_SIGN_IN_FILE, value: /run/sign-in/sign-in.yaml}
            {{- end }}
            {{- if $isAdapter }}
            - {name: BEDKEEPER_SECRETS, value: /run/gateways}
            {{- else }}
            {{- include "bedkeeper.databaseUrl" $ | nindent 12 }}
            {{- end }}
            {{- if $hasFiles }}
            - {name: BEDKEEPER_JOB_FILES, value: /var/lib/bedkeeper/job-files}
            {{- end }}
            {{- range $variable, $value := $.Values.env }}
            - {name: {{ $variable | quote }}, value: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}}
            {{- end }}
          # A start may include a migration.
          startupProbe: {grpc: {port: 7480}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {grpc: {port: 7480}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {grpc: {port: 7480}, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6}
          resources: {{ toJson ($own.resources | default $.Values.resources) }}
          volumeMounts:
            - {name: tokens, mountPath: /run/tokens, readOnly: true}
            {{- if $hasFiles }}
            - {name: job-files, mountPath: /var/lib/bedkeeper/job-files}
            {{- end }}
            {{- if $signsIn }}
            - {name: sign-in, mountPath: /run/sign-in, readOnly: true}
            {{- end }}
            {{- if $isAdapter }}
            - {name: gateways, mountPath: /run/gateways, readOnly: true}
            {{- else }}
            - {name: database, mountPath: /run/database, readOnly: true}
            {{- end }}
            {{- if not $.Values.tls.insecure }}
            - {name: tls, mountPath: /run/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: tokens, emptyDir: {medium: Memory}}
        {{- if $hasFiles }}
        - {name: job-files, persistentVolumeClaim: {claimName: {{ $filesClaim | quote }}}}
        {{- end }}
        - {name: database, secret: {secretName: {{ $.Values.database.secretName | quote }}, defaultMode: 288}} # 0440
        {{- if $signsIn }}
        - {name: sign-in, secret: {secretName: {{ $.Values.signInSecretName | quote }}}}
        {{- end }}
        {{- if $isAdapter }}
        - {name: gateways, secret: {secretName: {{ $.Values.gatewayKeysSecretName | quote }}, optional: true}}
        {{- end }}
        {{- if not $.Values.tls.insecure }}
        - {name: tls, secret: {secretName: {{ $.Values.tls.secretName | quote }}}}
        {{- end }}
{{- if and $hasFiles (not $.Values.jobFiles.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $filesClaim | quote }}
  labels: {{- include "bedkeeper.selector" $it | nindent 4 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: {{ $.Values.jobFiles.storageClass | quote }}
  resources: {requests: {storage: {{ $.Values.jobFiles.size | quote }}}}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "bedkeeper.metadata" $it | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "bedkeeper.selector" $it | nindent 6 }}
{{- end }}
