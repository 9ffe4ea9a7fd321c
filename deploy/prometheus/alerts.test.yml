# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a restart is no outage
    interval: 1m
    input_series:
      - {series: 'up{job="calibd", instance="a"}', values: '1 0x10'}
      - {series: 'up{job="calibd", instance="b"}', values: '1 1 1 1 1 0 1x5'}
      - {series: 'up{job="node", instance="c"}', values: '0x10'}
    alert_rule_test:
      - {eval_time: 2m, alertname: CalibdDown, exp_alerts: []}
      - eval_time: 5m
        alertname: CalibdDown
        exp_alerts:
          - exp_labels: {severity: critical, job: calibd, instance: a}
            exp_annotations:
              summary: "calibd at a does not answer; check its service."

  - name: a full disk
    interval: 1m
    input_series:
      - {series: 'calibd_store_writable{instance="a"}', values: '1 0 0 0 1'}
    alert_rule_test:
      - eval_time: 3m
        alertname: CalibdStoreUnwritable
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "calibd at a cannot store scans; free disk space."
      - {eval_time: 4m, alertname: CalibdStoreUnwritable, exp_alerts: []}

  - name: an offline instrument raises one alert, not two
    interval: 1m
    input_series:
      - {series: 'calibd_online{instrument="a"}', values: '0x10'}
      - {series: 'calibd_status_code{instrument="a"}', values: '1x10'}
    alert_rule_test:
      - {eval_time: 1m, alertname: CalibdOffline, exp_alerts: []}
      - eval_time: 10m
        alertname: CalibdOffline
        exp_alerts:
          - exp_labels: {severity: critical, instrument: a}
            exp_annotations:
              summary: "a receives no scans; its status page says why."
      - {eval_time: 10m, alertname: CalibdNoNumber, exp_alerts: []}

  - name: one reconnection is not many
    interval: 1m
    input_series:
      - {series: 'calibd_connections_total{instrument="a"}', values: '1+3x10'}
      - {series: 'calibd_connections_total{instrument="b"}', values: '1x5 2x5'}
    alert_rule_test:
      - eval_time: 10m
        alertname: CalibdReconnecting
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "a keeps reconnecting; check the ACL, and for a second daemon."

  - name: results on the way are not held back
    interval: 1m
    input_series:
      - {series: 'calibd_unpublished_results{instrument="a"}', values: '0+300x10'}
      - {series: 'calibd_unpublished_results{instrument="b"}', values: '3x10'}
    alert_rule_test:
      - {eval_time: 3m, alertname: CalibdResultsHeldBack, exp_alerts: []}
      - eval_time: 10m
        alertname: CalibdResultsHeldBack
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "Results of a are stored but not published; check the broker."

  - name: a gap in the counter or a lost session
    interval: 1m
    input_series:
      - {series: 'calibd_missed_scans_total{instrument="a"}', values: '0 0 4x30'}
      - {series: 'calibd_events_total{instrument="b", type="session_lost"}', values: '0 0 1x30'}
      - {series: 'calibd_events_total{instrument="c", type="model_activated"}', values: '0 0 1x30'}
    alert_rule_test:
      - {eval_time: 1m, alertname: CalibdScansLost, exp_alerts: []}
      - eval_time: 5m
        alertname: CalibdScansLost
        exp_alerts:
          - exp_labels: {severity: critical, instrument: a}
            exp_annotations:
              summary: "Scans of a may be lost; check the broker's queue limits and persistence."
          - exp_labels: {severity: critical, instrument: b}
            exp_annotations:
              summary: "Scans of b may be lost; check the broker's queue limits and persistence."
      - {eval_time: 30m, alertname: CalibdScansLost, exp_alerts: []}

  - name: slow results
    interval: 1m
    input_series:
      - {series: 'calibd_scan_latency_seconds_bucket{instrument="a", le="1.0"}', values: '0+90x20'}
      - {series: 'calibd_scan_latency_seconds_bucket{instrument="a", le="5.0"}', values: '0+100x20'}
      - {series: 'calibd_scan_latency_seconds_bucket{instrument="a", le="+Inf"}', values: '0+100x20'}
      - {series: 'calibd_scan_latency_seconds_bucket{instrument="b", le="1.0"}', values: '0+999x20'}
      - {series: 'calibd_scan_latency_seconds_bucket{instrument="b", le="5.0"}', values: '0+1000x20'}
      - {series: 'calibd_scan_latency_seconds_bucket{instrument="b", le="+Inf"}', values: '0+1000x20'}
    alert_rule_test:
      - {eval_time: 5m, alertname: CalibdSlow, exp_alerts: []}
      - eval_time: 20m
        alertname: CalibdSlow
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "Results of a take over a second; check the disk and the load."

  - name: a refused command
    interval: 1m
    input_series:
      - {series: 'calibd_events_total{instrument="a", type="command_refused"}', values: '0 0 1x30'}
    alert_rule_test:
      - eval_time: 5m
        alertname: CalibdCommandRefused
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a, type: command_refused}
            exp_annotations:
              summary: "a refused a remote command; its events say why."
      - {eval_time: 30m, alertname: CalibdCommandRefused, exp_alerts: []}

  - name: failures and outliers in turn, but not a service visit or one bad scan
    interval: 1m
    input_series:
      - {series: 'calibd_online{instrument="a"}', values: '1x8'}
      - {series: 'calibd_online{instrument="b"}', values: '1x8'}
      - {series: 'calibd_online{instrument="c"}', values: '1x8'}
      - {series: 'calibd_status_code{instrument="a"}', values: '1 3 1 3 1 3 1 3'}
      - {series: 'calibd_status_code{instrument="b"}', values: '2x8'}
      - {series: 'calibd_status_code{instrument="c"}', values: '0 0 0 0 0 0 3 3'}
    alert_rule_test:
      - {eval_time: 4m, alertname: CalibdNoNumber, exp_alerts: []}
      - eval_time: 7m
        alertname: CalibdNoNumber
        exp_alerts:
          - exp_labels: {severity: critical, instrument: a}
            exp_annotations:
              summary: "a gives no number; follow the advice on its status page."

  - name: drift that passes from stage to stage, but not drift that is mended
    interval: 1m
    input_series:
      - {series: 'calibd_stage{instrument="a", stage="drift_detected"}', values: '1x20 stale'}
      - {series: 'calibd_stage{instrument="a", stage="gathering_evidence"}', values: '_x21 1x20'}
      - {series: 'calibd_stage{instrument="b", stage="drift_detected"}', values: '1x20 stale'}
      - {series: 'calibd_stage{instrument="b", stage="watching"}', values: '_x21 1x20'}
    alert_rule_test:
      - {eval_time: 25m, alertname: CalibdDrift, exp_alerts: []}
      - eval_time: 35m
        alertname: CalibdDrift
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "a has drifted and is not mended; follow the advice on its status page."

  - name: lasting maintenance
    interval: 1m
    input_series:
      - {series: 'calibd_status_code{instrument="a"}', values: '4x130'}
      - {series: 'calibd_status_code{instrument="b"}', values: '0x100 4x30'}
    alert_rule_test:
      - {eval_time: 1h, alertname: CalibdMaintenance, exp_alerts: []}
      - eval_time: 125m
        alertname: CalibdMaintenance
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "a needs maintenance; follow the advice on its status page."

  - name: a candidate that waits
    interval: 1m
    input_series:
      - {series: 'calibd_stage{instrument="a", stage="awaiting_approval"}', values: '1x40'}
    alert_rule_test:
      - {eval_time: 10m, alertname: CalibdAwaitingApproval, exp_alerts: []}
      - eval_time: 40m
        alertname: CalibdAwaitingApproval
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "A model for a awaits `calibd approve`."
      - {eval_time: 40m, alertname: CalibdDrift, exp_alerts: []}

  - name: a correction that nobody confirms
    interval: 1m
    input_series:
      - {series: 'calibd_model_provisional{instrument="a", product="wheat"}', values: '1x1500'}
      - {series: 'calibd_model_provisional{instrument="b"}', values: '1x600 0x900'}
    alert_rule_test:
      - {eval_time: 23h, alertname: CalibdUnconfirmedModel, exp_alerts: []}
      - eval_time: 25h
        alertname: CalibdUnconfirmedModel
        exp_alerts:
          - exp_labels: {severity: warning, instrument: a}
            exp_annotations:
              summary: "The correction of a is still provisional; scan a standard or send a lab value."
