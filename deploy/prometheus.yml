global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # The alerts and the dashboard select this job by its name.
  - job_name: keyrelay
    static_configs:
      - targets: ["127.0.0.1:9464"]
