apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: https://prometheus:9090
    isDefault: true
    jsonData: {tlsAuthWithCACert: true, timeInterval: 15s}
    secureJsonData:
      tlsCACert: $__file{/run/secrets/ca.crt}
