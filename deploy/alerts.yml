groups:
  - name: keyrelay
    rules:
      - alert: KeyrelayDown
        expr: up{job="keyrelay"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The relay does not answer scrapes.

      - alert: KeyrelayNotScraped
        expr: absent(up{job="keyrelay"})
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Prometheus has no job named keyrelay, so no other alert can fire.

      - alert: KeyrelayClusterDegraded
        expr: keyrelay_cluster_degraded{job="keyrelay"} == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The node cannot use NATS, so no host can register there.

      - alert: KeyrelayRestarting
        expr: changes(process_start_time_seconds{job="keyrelay"}[30m]) > 3
        labels: { severity: warning }
        annotations:
          summary: The relay keeps restarting. Read its log.

      - alert: KeyrelayHostsLeft
        expr: |
          sum by (instance) (keyrelay_hosts{job="keyrelay"})
            < 0.5 * (sum by (instance) (keyrelay_hosts{job="keyrelay"} offset 30m) >= 10)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over half of the hosts have left. Check DNS, the certificate and the proxy.

      - alert: KeyrelayCallbacksUndelivered
        expr: |
          sum by (instance) (rate(keyrelay_requests_total{job="keyrelay", kind!="other", outcome=~"BadHostResponse|HostBusy|HostOffline|HostTimeout|LinkLost"}[5m]))
            / sum by (instance) (rate(keyrelay_requests_total{job="keyrelay", kind!="other"}[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 10% of callbacks fail because of their hosts or links.

      - alert: KeyrelayIdentityUnavailable
        expr: |
          sum by (instance) (rate(keyrelay_requests_total{job="keyrelay", kind!="other", outcome=~"IdentityUnavailable"}[5m]))
            / sum by (instance) (rate(keyrelay_requests_total{job="keyrelay", kind!="other"}[5m])) > 0.1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: Over 10% of callbacks cannot be verified. Check DNS and the PLC directory.

      - alert: KeyrelayCallbacksSlow
        expr: |
          histogram_quantile(0.9, sum by (instance, le) (
            rate(keyrelay_request_duration_seconds_bucket{job="keyrelay", kind!="other"}[5m])
          )) > 2.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 10% of callbacks take more than 2.5 s. Callers give up at 10 s.

      - alert: KeyrelayQueuesFilling
        expr: keyrelay_queued_bytes{job="keyrelay"} > 256 * 1024 * 1024
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The relay holds over 256 MiB for slow hosts or callers.

      - alert: KeyrelayDescriptorsLow
        expr: process_open_fds{job="keyrelay"} / process_max_fds{job="keyrelay"} > 0.8
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 80% of the descriptors are in use. Raise the hard limit.

      - alert: KeyrelayCertificateOrdersFailing
        expr: |
          sum by (instance) (increase(keyrelay_certificate_orders_total{job="keyrelay", outcome="failed"}[6h])) > 2
            unless sum by (instance) (increase(keyrelay_certificate_orders_total{job="keyrelay", outcome="issued"}[6h])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Certificate orders fail, and none succeeds. Read the log, and check that port 443 is reachable.
