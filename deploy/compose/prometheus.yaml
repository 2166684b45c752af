global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [/etc/bedkeeper/alerts.yaml]
scrape_configs:
  - job_name: bedkeeper
    scheme: https
    tls_config: {ca_file: /run/secrets/ca.crt}
    static_configs:
      - targets:
          - orchestrator:7490
          - identity:7490
          - inventory:7490
          - leases:7490
          - dispatch:7490
          - gateway-adapter:7490
