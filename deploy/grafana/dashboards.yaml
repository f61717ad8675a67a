apiVersion: 1
providers:
  - name: Splitfire
    type: file
    options:
      path: /etc/grafana/dashboards
