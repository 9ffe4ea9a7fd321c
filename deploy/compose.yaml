# In this folder, with GRAFANA_PASSWORD set:
#   docker compose --profile demo up     simulated instruments, Prometheus and Grafana
#   docker compose --profile plant up    Mosquitto and the daemon instead, from ./site
# Every port is published on loopback. MQTT_BIND opens the broker to the plant's network.
# docs/operations.md says what ./site holds. It needs Compose 2.23.1 or later.
name: calibd

x-calibd: &calibd
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ports: ["127.0.0.1:9464:9464"]

services:
  demo:
    <<: *calibd
    profiles: [demo]
    command: [demo, --http, "0.0.0.0:9464", --seconds, "900"]
    networks:
      default: {aliases: [calibd]}

  calibd:
    <<: *calibd
    profiles: [plant]
    restart: unless-stopped
    stop_grace_period: 60s
    depends_on: [mosquitto]
    volumes:
      - ./site/calibd:/etc/calibd:ro
      - calibd:/var/lib/calibd

  mosquitto:
    image: eclipse-mosquitto:2.0
    profiles: [plant]
    restart: unless-stopped
    # It saves its queues when it stops.
    stop_grace_period: 60s
    # A new volume belongs to root, and the broker drops to its own user.
    command:
      - sh
      - -c
      - chown mosquitto /var/lib/mosquitto && exec mosquitto -c /etc/mosquitto/mosquitto.conf
    ports:
      - "${MQTT_BIND:-127.0.0.1}:8883:8883"
      - "${MQTT_BIND:-127.0.0.1}:8884:8884"
    volumes:
      - ./site/mosquitto:/etc/mosquitto:ro
      - mosquitto:/var/lib/mosquitto

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    configs:
      - {source: daemons, target: /etc/prometheus/daemons.yml}
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:11.6.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
    configs:
      - {source: datasource, target: /etc/grafana/provisioning/datasources/calibd.yml}
    volumes:
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/calibd:ro
      - grafana:/var/lib/grafana

# The files of these names elsewhere in this folder say 127.0.0.1; here, services have names.
configs:
  daemons:
    content: |
      - targets: ["calibd:9464"]
  datasource:
    content: |
      apiVersion: 1
      datasources:
        - {name: Prometheus, type: prometheus, access: proxy, url: "http://prometheus:9090"}

volumes:
  calibd:
  mosquitto:
  prometheus:
  grafana:
