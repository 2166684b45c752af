# Traces are kept in memory, and are lost at a restart.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
        tls: &tls {cert_file: /run/secrets/dashboards.crt, key_file: /run/secrets/dashboards.key}
exporters:
  jaeger_storage_exporter: {trace_storage: recent}
extensions:
  jaeger_storage:
    backends:
      recent:
        memory: {max_traces: 50000}
  jaeger_query:
    storage: {traces: recent}
    http: {endpoint: "0.0.0.0:16686", tls: *tls}
service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}
