# docker compose up --build [--scale decode=2]. See docs/operations.md.
# A variable without a value is passed on from your shell, if it is set there.
name: splitfire

x-environment: &environment
  SPLITFIRE_CLUSTER_TOKEN_FILE: /secrets/cluster-token # the first service to start makes it
  SPLITFIRE_KVSTORE: kvstore:8103
  SPLITFIRE_MODEL:
  HF_TOKEN:
  OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://jaeger:4318/v1/traces

x-worker-environment: &worker-environment
  <<: *environment
  SPLITFIRE_KV_TRANSPORT: grpc # containers share no memory
  SPLITFIRE_KV_CACHE_MEMORY:
  SPLITFIRE_MAX_MODEL_LEN:
  SPLITFIRE_THREADS:

x-healthcheck: &healthcheck
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 30m # for a first download

x-service: &service
  build:
    context: .
    target: cpu
  volumes:
    - models:/cache
    - secrets:/secrets
  restart: unless-stopped
  stop_grace_period: 30s # above --drain-timeout
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gateway:
    <<: *service
    command: [gateway, --prefill, "prefill:8101", --decode, "decode:8102"]
    environment:
      <<: *environment
      SPLITFIRE_API_KEY:
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, splitfire.cli.probe, "50051"]
    # Services may start in any order. This has the gateway stop first, so that it drains onto live workers.
    depends_on: [prefill, decode, kvstore]

  prefill:
    <<: *service
    command: [prefill]
    environment: *worker-environment
    cpu_shares: 512 # each worker has a thread for every core, so when both are busy, streams should win
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, splitfire.cli.probe, "8101"]

  decode:
    <<: *service
    command: [decode]
    environment: *worker-environment
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, splitfire.cli.probe, "8102"]

  kvstore:
    <<: *service
    command: [kvstore]
    scale: ${SPLITFIRE_KV_STORES:-1}
    environment:
      <<: *environment
      SPLITFIRE_KV_STORE_MEMORY:
      SPLITFIRE_KV_STORES: ${SPLITFIRE_KV_STORES:-1} # each takes a folder of its own in the volume
      SPLITFIRE_KV_DIR: ${SPLITFIRE_KV_DIR-/kv} # set it empty to keep nothing on disk
      SPLITFIRE_KV_DIR_SIZE:
    volumes:
      - secrets:/secrets
      - kv:/kv
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -m, splitfire.cli.probe, "8103"]

  jaeger:
    image: jaegertracing/jaeger:2.15.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # as a viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true" # or there would be an account with a known password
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
