apiVersion: 1
providers:
  - name: reweigh
    type: file
    options:
      path: /etc/grafana/dashboards
