# Run with `promtool test rules alerts_test.yml`. Each alert must fire for "bad", not too early, and not for "good".
rule_files: [alerts.yml]

tests:
  - name: KeyrelayDown
    interval: 1m
    input_series:
      - series: up{job="keyrelay", instance="bad"}
        values: 0x10
      - series: up{job="keyrelay", instance="good"}
        values: 1 1 1 1 0 1x5
    alert_rule_test:
      - { alertname: KeyrelayDown, eval_time: 1m, exp_alerts: [] }
      - alertname: KeyrelayDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: keyrelay, instance: bad, severity: critical }
            exp_annotations:
              summary: The relay does not answer scrapes.

  - name: KeyrelayClusterDegraded
    interval: 1m
    input_series:
      - series: keyrelay_cluster_degraded{job="keyrelay", instance="bad"}
        values: 1x10
      - series: keyrelay_cluster_degraded{job="keyrelay", instance="good"}
        values: 0 0 0 0 1 0x5
    alert_rule_test:
      - { alertname: KeyrelayClusterDegraded, eval_time: 1m, exp_alerts: [] }
      - alertname: KeyrelayClusterDegraded
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: keyrelay, instance: bad, severity: critical }
            exp_annotations:
              summary: The node cannot use NATS, so no host can register there.

  - name: KeyrelayNotScraped
    interval: 1m
    input_series:
      - series: up{job="keyrelay", instance="good"}
        values: 1x10
    alert_rule_test:
      - { alertname: KeyrelayNotScraped, eval_time: 10m, exp_alerts: [] }
      - alertname: KeyrelayNotScraped
        eval_time: 25m
        exp_alerts:
          - exp_labels: { job: keyrelay, severity: warning }
            exp_annotations:
              summary: Prometheus has no job named keyrelay, so no other alert can fire.

  - name: KeyrelayRestarting
    interval: 1m
    input_series:
      - series: process_start_time_seconds{job="keyrelay", instance="bad"}
        values: 0+60x10
      - series: process_start_time_seconds{job="keyrelay", instance="good"}
        values: 0x4 300x5
    alert_rule_test:
      - { alertname: KeyrelayRestarting, eval_time: 3m, exp_alerts: [] }
      - alertname: KeyrelayRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: keyrelay, instance: bad, severity: warning }
            exp_annotations:
              summary: The relay keeps restarting. Read its log.

  - name: KeyrelayHostsLeft
    interval: 1m
    input_series:
      - series: keyrelay_hosts{job="keyrelay", instance="bad", transport="json"}
        values: 100x30 20x10
      - series: keyrelay_hosts{job="keyrelay", instance="good", transport="json"}
        values: 100x30 20x10
      - series: keyrelay_hosts{job="keyrelay", instance="good", transport="h2"}
        values: 0x30 70x10
    alert_rule_test:
      - { alertname: KeyrelayHostsLeft, eval_time: 33m, exp_alerts: [] }
      - alertname: KeyrelayHostsLeft
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: Over half of the hosts have left. Check DNS, the certificate and the proxy.

  - name: KeyrelayCallbacksUndelivered
    interval: 1m
    input_series:
      - series: keyrelay_requests_total{job="keyrelay", instance="bad", kind="submitBid", outcome="delivered"}
        values: 0+80x20
      - series: keyrelay_requests_total{job="keyrelay", instance="bad", kind="submitBid", outcome="HostOffline"}
        values: 0+20x20
      - series: keyrelay_requests_total{job="keyrelay", instance="good", kind="submitBid", outcome="delivered"}
        values: 0+95x20
      - series: keyrelay_requests_total{job="keyrelay", instance="good", kind="submitBid", outcome="HostOffline"}
        values: 0+5x20
      - series: keyrelay_requests_total{job="keyrelay", instance="good", kind="submitBid", outcome="AuthenticationRequired"}
        values: 0+20x20
      - series: keyrelay_requests_total{job="keyrelay", instance="good", kind="other", outcome="HostOffline"}
        values: 0+500x20
    alert_rule_test:
      - { alertname: KeyrelayCallbacksUndelivered, eval_time: 5m, exp_alerts: [] }
      - alertname: KeyrelayCallbacksUndelivered
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: Over 10% of callbacks fail because of their hosts or links.

  - name: KeyrelayIdentityUnavailable
    interval: 1m
    input_series:
      - series: keyrelay_requests_total{job="keyrelay", instance="bad", kind="submitBid", outcome="delivered"}
        values: 0+80x20
      - series: keyrelay_requests_total{job="keyrelay", instance="bad", kind="submitBid", outcome="IdentityUnavailable"}
        values: 0+20x20
      - series: keyrelay_requests_total{job="keyrelay", instance="good", kind="submitBid", outcome="delivered"}
        values: 0+95x20
      - series: keyrelay_requests_total{job="keyrelay", instance="good", kind="submitBid", outcome="IdentityUnavailable"}
        values: 0+5x20
    alert_rule_test:
      - { alertname: KeyrelayIdentityUnavailable, eval_time: 5m, exp_alerts: [] }
      - alertname: KeyrelayIdentityUnavailable
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations:
              summary: Over 10% of callbacks cannot be verified. Check DNS and the PLC directory.

  - name: KeyrelayCallbacksSlow
    interval: 1m
    input_series:
      - series: keyrelay_request_duration_seconds_bucket{job="keyrelay", instance="bad", kind="submitBid", le="2.5"}
        values: 0+80x20
      - series: keyrelay_request_duration_seconds_bucket{job="keyrelay", instance="bad", kind="submitBid", le="10"}
        values: 0+100x20
      - series: keyrelay_request_duration_seconds_bucket{job="keyrelay", instance="bad", kind="submitBid", le="+Inf"}
        values: 0+100x20
      - series: keyrelay_request_duration_seconds_bucket{job="keyrelay", instance="good", kind="submitBid", le="2.5"}
        values: 0+95x20
      - series: keyrelay_request_duration_seconds_bucket{job="keyrelay", instance="good", kind="submitBid", le="10"}
        values: 0+100x20
      - series: keyrelay_request_duration_seconds_bucket{job="keyrelay", instance="good", kind="submitBid", le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - { alertname: KeyrelayCallbacksSlow, eval_time: 5m, exp_alerts: [] }
      - alertname: KeyrelayCallbacksSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: Over 10% of callbacks take more than 2.5 s. Callers give up at 10 s.

  - name: KeyrelayQueuesFilling
    interval: 1m
    input_series:
      - series: keyrelay_queued_bytes{job="keyrelay", instance="bad"}
        values: 300000000x20
      - series: keyrelay_queued_bytes{job="keyrelay", instance="good"}
        values: 200000000x20
    alert_rule_test:
      - { alertname: KeyrelayQueuesFilling, eval_time: 5m, exp_alerts: [] }
      - alertname: KeyrelayQueuesFilling
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: keyrelay, instance: bad, severity: warning }
            exp_annotations:
              summary: The relay holds over 256 MiB for slow hosts or callers.

  - name: KeyrelayDescriptorsLow
    interval: 1m
    input_series:
      - series: process_open_fds{job="keyrelay", instance="bad"}
        values: 900x10
      - series: process_max_fds{job="keyrelay", instance="bad"}
        values: 1024x10
      - series: process_open_fds{job="keyrelay", instance="good"}
        values: 700x10
      - series: process_max_fds{job="keyrelay", instance="good"}
        values: 1024x10
    alert_rule_test:
      - { alertname: KeyrelayDescriptorsLow, eval_time: 2m, exp_alerts: [] }
      - alertname: KeyrelayDescriptorsLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: { job: keyrelay, instance: bad, severity: critical }
            exp_annotations:
              summary: Over 80% of the descriptors are in use. Raise the hard limit.

  - name: KeyrelayCertificateOrdersFailing
    interval: 1m
    input_series:
      - series: keyrelay_certificate_orders_total{job="keyrelay", instance="bad", outcome="failed"}
        values: 0+1x30
      - series: keyrelay_certificate_orders_total{job="keyrelay", instance="bad", outcome="issued"}
        values: 0x30
      - series: keyrelay_certificate_orders_total{job="keyrelay", instance="good", outcome="failed"}
        values: 0+1x30
      - series: keyrelay_certificate_orders_total{job="keyrelay", instance="good", outcome="issued"}
        values: 0x20 1x9
    alert_rule_test:
      - { alertname: KeyrelayCertificateOrdersFailing, eval_time: 10m, exp_alerts: [] }
      - alertname: KeyrelayCertificateOrdersFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations:
              summary: Certificate orders fail, and none succeeds. Read the log, and check that port 443 is reachable.
