image:
  # Built from deploy/Dockerfile and pushed to a registry of yours. Required.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullSecrets: []

database:
  # A Secret whose key "url" is the URL of your PostgreSQL. All its keys are also files under /run/database, so the
  # URL can end in ?sslmode=verify-full&sslrootcert=/run/database/ca.crt
  secretName: bedkeeper-database

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it.
  secretName: bedkeeper-tls
  # Turns TLS off, for a service mesh that encrypts.
  insecure: false

# A Secret with one key for each gateway, named as its executor. Only the gateway adapter sees it. It may come later.
gatewayKeysSecretName: bedkeeper-gateway-keys

# Of each hub service. The board has one.
replicas: 2

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

# For every hub service: BEDKEEPER_LEASE_TERMS, BEDKEEPER_JOB_RETENTION, OTEL_EXPORTER_OTLP_ENDPOINT and the like.
env: {}

# Each takes replicas, resources, serviceType and serviceAnnotations. Clients outside the cluster need the first five,
# and the four after the orchestrator need "advertise": the HOST:PORT that clients are told.
services:
  orchestrator: {}
  identity: {}
  inventory: {}
  leases: {}
  dispatch: {}
  gateway-adapter: {}
  board: {enabled: true}
