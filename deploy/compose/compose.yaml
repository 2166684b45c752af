# A hub on one machine, with TLS on every hop. Run ./prepare HOST first; docs/run/hub.md has the steps.
name: bedkeeper

x-database: &database
  BEDKEEPER_DATABASE_URL: postgresql://bedkeeper:${POSTGRES_PASSWORD:?run ./prepare first}@postgres:5432/postgres?sslmode=verify-full&sslrootcert=/run/secrets/ca.crt

x-network: &network
  BEDKEEPER_LISTEN: 0.0.0.0:7400
  BEDKEEPER_TLS_CERT: /run/secrets/hub.crt
  BEDKEEPER_TLS_KEY: /run/secrets/hub.key
  BEDKEEPER_CA: /run/secrets/ca.crt

x-settings: &settings
  <<: *network
  BEDKEEPER_METRICS_LISTEN: 0.0.0.0:7490
  BEDKEEPER_ORCHESTRATOR_ADDRESS: orchestrator:7400
  BEDKEEPER_IDENTITY_ADDRESS: identity:7400
  BEDKEEPER_LEASES_ADDRESS: leases:7400
  BEDKEEPER_DISPATCH_ADDRESS: dispatch:7400
  BEDKEEPER_INVENTORY_ADDRESS: inventory:7400
  BEDKEEPER_GATEWAY_ADAPTER_ADDRESS: gateway-adapter:7400
  OTEL_EXPORTER_OTLP_ENDPOINT: https://jaeger:4317
  OTEL_EXPORTER_OTLP_CERTIFICATE: /run/secrets/ca.crt
  # From .env or the shell. An empty one has its default.
  BEDKEEPER_HISTORY_RETENTION: ${BEDKEEPER_HISTORY_RETENTION:-}
  BEDKEEPER_RUN_RETENTION: ${BEDKEEPER_RUN_RETENTION:-}
  BEDKEEPER_JOB_RETENTION: ${BEDKEEPER_JOB_RETENTION:-}
  BEDKEEPER_USER_CALLS: ${BEDKEEPER_USER_CALLS:-}
  BEDKEEPER_USER_STREAMS: ${BEDKEEPER_USER_STREAMS:-}
  BEDKEEPER_USER_RUNNING_CALLS: ${BEDKEEPER_USER_RUNNING_CALLS:-}
  BEDKEEPER_USER_RUNNING_EXPENSIVE_CALLS: ${BEDKEEPER_USER_RUNNING_EXPENSIVE_CALLS:-}
  BEDKEEPER_USER_LOCKS: ${BEDKEEPER_USER_LOCKS:-}
  BEDKEEPER_USER_WAITERS: ${BEDKEEPER_USER_WAITERS:-}
  BEDKEEPER_USER_RESERVATIONS: ${BEDKEEPER_USER_RESERVATIONS:-}
  BEDKEEPER_RESERVATION_HORIZON: ${BEDKEEPER_RESERVATION_HORIZON:-}
  BEDKEEPER_CLEANUP_TIME: ${BEDKEEPER_CLEANUP_TIME:-}
  BEDKEEPER_USER_LOCK_HISTORY_BYTES: ${BEDKEEPER_USER_LOCK_HISTORY_BYTES:-}
  BEDKEEPER_USER_JOB_BYTES: ${BEDKEEPER_USER_JOB_BYTES:-}
  BEDKEEPER_USER_SEARCH_BYTES: ${BEDKEEPER_USER_SEARCH_BYTES:-}
  BEDKEEPER_DATABASE_IDLE_TIMEOUT: ${BEDKEEPER_DATABASE_IDLE_TIMEOUT:-}

x-kept-running: &kept-running
  restart: unless-stopped
  logging: {driver: local}

x-image: &image
  image: bedkeeper:0.2.0
  pull_policy: never
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-service: &service
  <<: [*image, *kept-running]
  secrets: [ca.crt, hub.crt, hub.key]
  # The lease service and the orchestrator first tell holders of the stop, and then let calls finish.
  stop_grace_period: 20s
  depends_on:
    tokens: {condition: service_completed_successfully}

services:
  postgres:
    <<: *kept-running
    image: postgres:17
    # PostgreSQL takes only a key that it owns and nobody else can read.
    entrypoint:
      - sh
      - -c
      - install -o postgres -m 600 /run/secrets/postgres.key /run/postgresql/postgres.key && exec docker-entrypoint.sh "$$@"
      - sh
    command:
      - postgres
      - --ssl=on
      - --ssl_cert_file=/run/secrets/postgres.crt
      - --ssl_key_file=/run/postgresql/postgres.key
      - --hba_file=/etc/bedkeeper/pg_hba.conf
      # An error's statement and detail quote the arguments of calls.
      - --log_min_error_statement=panic
      - --log_error_verbosity=terse
    environment:
      POSTGRES_USER: bedkeeper
      POSTGRES_DB: postgres
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run ./prepare first}
    secrets: [postgres.crt, postgres.key]
    volumes:
      - database:/var/lib/postgresql/data
      - ./pg_hba.conf:/etc/bedkeeper/pg_hba.conf:ro
    healthcheck:
      # Over TCP, on which the server of the first set-up does not listen.
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 2s
      retries: 60

  # Gives each service its token, and exits.
  tokens:
    <<: *image
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [service-token, orchestrator, inventory, leases, dispatch, gateway-adapter, --into, /run/tokens]
    environment: *database
    secrets: [ca.crt]
    volumes:
      - orchestrator-token:/run/tokens/orchestrator
      - inventory-token:/run/tokens/inventory
      - leases-token:/run/tokens/leases
      - dispatch-token:/run/tokens/dispatch
      - gateway-adapter-token:/run/tokens/gateway-adapter
    depends_on:
      postgres: {condition: service_healthy}

  orchestrator:
    <<: *service
    command: [serve, orchestrator]
    environment:
      <<: [*settings, *database]
      BEDKEEPER_SERVICE_TOKEN_FILE: /run/tokens/orchestrator/token
      BEDKEEPER_ADVERTISE_IDENTITY: ${BEDKEEPER_HOST:?run ./prepare first}:7401
      BEDKEEPER_ADVERTISE_INVENTORY: ${BEDKEEPER_HOST}:7402
      BEDKEEPER_ADVERTISE_LEASES: ${BEDKEEPER_HOST}:7403
      BEDKEEPER_ADVERTISE_DISPATCH: ${BEDKEEPER_HOST}:7404
    volumes: ["orchestrator-token:/run/tokens/orchestrator:ro"]
    ports: ["7400:7400"]

  identity:
    <<: *service
    command: [serve, identity]
    environment:
      <<: [*settings, *database]
      BEDKEEPER_SIGN_IN_FILE: ${BEDKEEPER_SIGN_IN_FILE:-}
    volumes: ["./secrets/sign-in:/run/sign-in:ro"]
    ports: ["7401:7400"]

  inventory:
    <<: *service
    command: [serve, inventory]
    environment:
      <<: [*settings, *database]
      BEDKEEPER_SERVICE_TOKEN_FILE: /run/tokens/inventory/token
    volumes: ["inventory-token:/run/tokens/inventory:ro"]
    ports: ["7402:7400"]

  leases:
    <<: *service
    command: [serve, leases]
    environment:
      <<: [*settings, *database]
      BEDKEEPER_SERVICE_TOKEN_FILE: /run/tokens/leases/token
    volumes: ["leases-token:/run/tokens/leases:ro"]
    ports: ["7403:7400"]

  dispatch:
    <<: *service
    command: [serve, dispatch]
    environment:
      <<: [*settings, *database]
      BEDKEEPER_SERVICE_TOKEN_FILE: /run/tokens/dispatch/token
      BEDKEEPER_JOB_FILES: /var/lib/bedkeeper/job-files
    volumes: ["dispatch-token:/run/tokens/dispatch:ro", "job-files:/var/lib/bedkeeper/job-files"]
    ports: ["7404:7400"]

  gateway-adapter:
    <<: *service
    command: [serve, gateway-adapter]
    environment:
      <<: *settings
      BEDKEEPER_SERVICE_TOKEN_FILE: /run/tokens/gateway-adapter/token
      BEDKEEPER_SECRETS: /run/gateways
    volumes:
      - gateway-adapter-token:/run/tokens/gateway-adapter:ro
      - ./secrets/gateways:/run/gateways:ro

  board:
    <<: *service
    command: [serve, board]
    environment:
      <<: *network
      BEDKEEPER_ADDRESS: orchestrator:7400
    ports: ["7406:7400"]

  # Jaeger and Prometheus ask for no password, so only this machine reaches them.
  jaeger:
    <<: *kept-running
    image: jaegertracing/jaeger:2.8.0
    command: [--config=/etc/bedkeeper/jaeger.yaml]
    secrets: [dashboards.crt, dashboards.key]
    volumes: ["./jaeger.yaml:/etc/bedkeeper/jaeger.yaml:ro"]
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    <<: *kept-running
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/bedkeeper/prometheus.yaml
      - --web.config.file=/etc/bedkeeper/prometheus-web.yaml
      - --web.listen-address=0.0.0.0:9090
      - --storage.tsdb.path=/prometheus
    secrets: [ca.crt, dashboards.crt, dashboards.key]
    volumes:
      - metrics:/prometheus
      - ./prometheus.yaml:/etc/bedkeeper/prometheus.yaml:ro
      - ./prometheus-web.yaml:/etc/bedkeeper/prometheus-web.yaml:ro
      - ../observability/alerts.yaml:/etc/bedkeeper/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *kept-running
    image: grafana/grafana:12.1.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./prepare first}
      GF_SERVER_PROTOCOL: https
      GF_SERVER_CERT_FILE: /run/secrets/dashboards.crt
      GF_SERVER_CERT_KEY: /run/secrets/dashboards.key
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/bedkeeper/dashboards/bedkeeper.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    secrets: [ca.crt, dashboards.crt, dashboards.key]
    volumes:
      - grafana:/var/lib/grafana
      - ./grafana-datasources.yaml:/etc/grafana/provisioning/datasources/bedkeeper.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/bedkeeper.yaml:ro
      - ../observability/dashboard.json:/etc/bedkeeper/dashboards/bedkeeper.json:ro
    ports: ["3000:3000"]

secrets:
  ca.crt: {file: secrets/ca.crt}
  hub.crt: {file: secrets/hub.crt}
  hub.key: {file: secrets/hub.key}
  postgres.crt: {file: secrets/postgres.crt}
  postgres.key: {file: secrets/postgres.key}
  dashboards.crt: {file: secrets/dashboards.crt}
  dashboards.key: {file: secrets/dashboards.key}

volumes:
  database:
  job-files:
  metrics:
  grafana:
  orchestrator-token:
  inventory-token:
  leases-token:
  dispatch-token:
  gateway-adapter-token:
