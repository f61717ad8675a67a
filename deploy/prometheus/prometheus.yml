global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # A gateway reports on the services behind it too.
  - job_name: splitfire
    static_configs:
      - targets: ["gateway:8000"]
