# prometheus.yml for a gateway with TLS. Compose chooses it when SPLITFIRE_TLS_CERT is set.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: splitfire
    scheme: https
    tls_config:
      ca_file: /host/tls-cert # the gateway's own certificate, which must name `gateway`
    static_configs:
      - targets: ["gateway:8000"]
