# Paths are relative to this file. To use a Prometheus that you already have, copy the job and
# the rules into it; the rules and dashboards expect the job to be named calibd.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: calibd
    file_sd_configs:
      - files: [daemons.yml]

# Alerts show in Prometheus itself. To send them on, name an Alertmanager:
# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["127.0.0.1:9093"]
