apiVersion: 1
providers:
  - name: llmproxy
    type: file
    options: {path: /var/lib/grafana/dashboards}
