apiVersion: 1
providers:
  - name: calibd
    folder: calibd
    type: file
    options:
      path: /etc/grafana/calibd
