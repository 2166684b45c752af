tls_server_config:
  cert_file: /run/secrets/dashboards.crt
  key_file: /run/secrets/dashboards.key
