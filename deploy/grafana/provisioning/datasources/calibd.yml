apiVersion: 1
datasources:
  - name: Prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # Prometheus's scrape_interval, from which Grafana works out the window of a rate.
      timeInterval: 15s
