apiVersion: 1
providers:
  - name: tensorsift
    type: file
    options: {path: /etc/grafana/dashboards}
