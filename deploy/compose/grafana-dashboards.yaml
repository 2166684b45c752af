apiVersion: 1
providers:
  - name: Bedkeeper
    type: file
    options: {path: /etc/bedkeeper/dashboards}
