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

# A Secret with sign-in.yaml, for signing in with company accounts and CI's ID tokens. Only identity sees it.
signInSecretName: ""

# The folder for jobs' files and output, which every replica of dispatch mounts. Name a class or a claim: few clusters'
# default class offers ReadWriteMany. With neither, jobs still run, and `job files` says why it has none.
jobFiles:
  # A class that offers ReadWriteMany. The chart's claim outlasts `helm uninstall`.
  storageClass: ""
  size: 200Gi
  # Or a ReadWriteMany claim of your own.
  existingClaim: ""

# Of each hub service. The board has one.
replicas: 2

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

# For every hub service: BEDKEEPER_LEASE_TERMS, BEDKEEPER_JOB_RETENTION, OTEL_EXPORTER_OTLP_ENDPOINT and the like.
env: {}

# The whole API at HOST:443. There is no Ingress unless a host is given.
ingress:
  host: ""
  className: ""
  # A Secret with the certificate for that host. Required.
  tlsSecretName: ""
  # The chart adds those that ingress-nginx needs. Another controller must be told to speak gRPC to the Service.
  annotations: {}

# Each takes replicas, resources, serviceType and serviceAnnotations. Clients need only the orchestrator. Those of
# release 0.1.0 also need the next four, each with "advertise": the HOST:PORT that they are told.
services:
  orchestrator: {}
  identity: {}
  inventory: {}
  leases: {}
  dispatch: {}
  gateway-adapter: {}
  board: {enabled: true}
