# critical: the plant has no number, or is losing data. warning: someone should act this shift.
# An instrument in service (`check`) and a process upset raise nothing.
groups:
  - name: calibd-daemon
    rules:
      - alert: CalibdDown
        expr: up{job="calibd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "calibd at {{ $labels.instance }} does not answer; check its service."

      - alert: CalibdStoreUnwritable
        expr: calibd_store_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "calibd at {{ $labels.instance }} cannot store scans; free disk space."

      - alert: CalibdOffline
        expr: calibd_online == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instrument }} receives no scans; its status page says why."

      # Between reconnections the instrument looks online, so CalibdOffline would not fire.
      - alert: CalibdReconnecting
        expr: increase(calibd_connections_total[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instrument }} keeps reconnecting; check the ACL, and for a second daemon."

      # A busy instrument always has a result or two on the way.
      - alert: CalibdResultsHeldBack
        expr: calibd_unpublished_results > 200
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Results of {{ $labels.instrument }} are stored but not published; check the broker."

      - alert: CalibdScansLost
        expr: >
          sum by (instrument) (increase(calibd_missed_scans_total[15m])) > 0
          or sum by (instrument) (increase(calibd_events_total{type="session_lost"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Scans of {{ $labels.instrument }} may be lost; check the broker's queue limits and persistence."

      - alert: CalibdSlow
        expr: >
          histogram_quantile(0.99,
            sum by (instrument, le) (rate(calibd_scan_latency_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Results of {{ $labels.instrument }} take over a second; check the disk and the load."

      - alert: CalibdCommandRefused
        expr: increase(calibd_events_total{type="command_refused"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instrument }} refused a remote command; its events say why."

  - name: calibd-instrument
    rules:
      # Failures and outliers may alternate, so the two statuses share one rule.
      - alert: CalibdNoNumber
        expr: (calibd_status_code == 1 or calibd_status_code == 3) and calibd_online == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instrument }} gives no number; follow the advice on its status page."

      - alert: CalibdDrift
        expr: >
          max by (instrument) (calibd_stage{stage=~"drift_detected|gathering_evidence|fitting"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instrument }} has drifted and is not mended; follow the advice on its status page."

      - alert: CalibdMaintenance
        expr: calibd_status_code == 4
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instrument }} needs maintenance; follow the advice on its status page."

      - alert: CalibdAwaitingApproval
        expr: max by (instrument) (calibd_stage{stage="awaiting_approval"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A model for {{ $labels.instrument }} awaits `calibd approve`."

      - alert: CalibdUnconfirmedModel
        expr: max by (instrument) (calibd_model_provisional) == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The correction of {{ $labels.instrument }} is still provisional; scan a standard or send a lab value."
