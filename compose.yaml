# docker compose up --build [--scale decode=2]. See docs/deployment.md.
# compose.settings.yaml passes on the settings in your shell, and mounts the files that they name.
name: splitfire

services:
  gateway:
    extends: {file: compose.settings.yaml, service: gateway}
    command: [gateway]
    ports:
      - ${SPLITFIRE_HOST:-127.0.0.1}:${SPLITFIRE_PORT:-8000}:8000
      - ${SPLITFIRE_HOST:-127.0.0.1}:${SPLITFIRE_GRPC_PORT:-50051}:50051
    healthcheck:
      test: [CMD, python, -m, splitfire.cli.probe, "50051"]
    # Services may start in any order. This has the gateway stop first, so that it drains onto live workers.
    depends_on: [prefill, decode, kvstore]

  prefill:
    extends: {file: compose.settings.yaml, service: worker}
    command: [prefill]
    scale: ${SPLITFIRE_PREFILL_WORKERS:-1}
    environment:
      SPLITFIRE_PORT: 8101
      SPLITFIRE_TENSOR_PARALLEL_SIZE: ${SPLITFIRE_PREFILL_TP:-${SPLITFIRE_TENSOR_PARALLEL_SIZE:-1}}
      SPLITFIRE_PIPELINE_PARALLEL_SIZE: ${SPLITFIRE_PREFILL_PP:-${SPLITFIRE_PIPELINE_PARALLEL_SIZE:-1}}
    cpu_shares: 512 # each worker has a thread for every core, so when both are busy, streams should win
    healthcheck:
      test: [CMD, python, -m, splitfire.cli.probe, "8101"]

  decode:
    extends: {file: compose.settings.yaml, service: worker}
    command: [decode]
    scale: ${SPLITFIRE_DECODE_WORKERS:-1}
    environment:
      SPLITFIRE_PORT: 8102
      SPLITFIRE_TENSOR_PARALLEL_SIZE: ${SPLITFIRE_DECODE_TP:-${SPLITFIRE_TENSOR_PARALLEL_SIZE:-1}}
      SPLITFIRE_PIPELINE_PARALLEL_SIZE: ${SPLITFIRE_DECODE_PP:-${SPLITFIRE_PIPELINE_PARALLEL_SIZE:-1}}
    healthcheck:
      test: [CMD, python, -m, splitfire.cli.probe, "8102"]

  kvstore:
    extends: {file: compose.settings.yaml, service: kvstore}
    command: [kvstore]
    scale: ${SPLITFIRE_KV_STORES:-1}
    environment:
      SPLITFIRE_PORT: 8103
    healthcheck:
      test: [CMD, python, -m, splitfire.cli.probe, "8103"]

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus${SPLITFIRE_TLS_CERT:+-tls}.yml
      - --storage.tsdb.path=/prometheus
      - --web.cors.origin=none # by default, any web page may read its API
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
      - type: bind
        source: ${SPLITFIRE_TLS_CERT:-/dev/null}
        target: /host/tls-cert
        read_only: true
        bind: {create_host_path: false}
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true" # or there would be an account with a known password
      GF_SERVER_ENFORCE_DOMAIN: "true" # any Host but localhost is redirected, which stops DNS rebinding
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/splitfire.json
    volumes:
      - ./deploy/grafana/datasources.yaml:/etc/grafana/provisioning/datasources/splitfire.yaml:ro
      - ./deploy/grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/splitfire.yaml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/splitfire.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  models:
  secrets:
  kv:
  metrics:
