# The server, PostgreSQL and one agent; with `--profile monitoring`, Prometheus and Grafana too.
# docs/reference/server.md says how to start.

x-preflight: &preflight
  build: {context: ., dockerfile: deploy/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-database: &database
  PREFLIGHT_DB: postgresql://preflight@db:5432/preflight
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env, as docs/reference/server.md shows}

services:
  db:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: preflight
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env, as docs/reference/server.md shows}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      # Over TCP, since while the image sets up, a passing server answers on the socket alone.
      test: [CMD, pg_isready, --quiet, --host, 127.0.0.1, --port, "5432"]
      interval: 5s
      retries: 24

  first-run:
    <<: *preflight
    entrypoint: [preflight-first-run]
    command: [/site, /tokens]
    environment:
      <<: *database
      SERVER_NAME: ${SERVER_NAME:-localhost}
      NODE_NAME: ${NODE_NAME:-container}
      NODES: ${NODES:-}
    volumes:
      - site:/site
      - server-tls:/tokens/server
      - agent-token:/tokens/agent
      - prometheus-token:/tokens/prometheus
    networks: [database]
    depends_on:
      db: {condition: service_healthy}

  server:
    <<: *preflight
    restart: unless-stopped
    command: [server, --host, 0.0.0.0, --port, "8420"]
    environment:
      <<: *database
      PREFLIGHT_TLS_CERT: /tokens/server/server.pem
      PREFLIGHT_TLS_KEY: /tokens/server/server.key
    volumes: ["server-tls:/tokens/server:ro"]
    ports: ["${SERVER_ADDRESS:-127.0.0.1}:8420:8420"]
    networks: [database, default]
    ulimits: {nofile: 65536}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h, ssl; ca = ssl.create_default_context(cafile='/tokens/server/ca.pem');
          c = h.HTTPSConnection('127.0.0.1', 8420, context=ca);
          c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)
      interval: 10s
      timeout: 5s
      start_period: 60s
    depends_on:
      first-run: {condition: service_completed_successfully}

  agent:
    <<: *preflight
    restart: unless-stopped
    command: [agent, --server, "https://server:8420", --node, "${NODE_NAME:-container}", --no-bench]
    environment:
      PREFLIGHT_CONFIG: /tokens/agent/preflight.toml
      PREFLIGHT_CA: /tokens/agent/ca.pem
    volumes: ["agent-token:/tokens/agent:ro", "agent-state:/var/lib/preflight"]
    depends_on:
      server: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus-token:/tokens/prometheus:ro
      - prometheus-data:/prometheus
    ports: ["127.0.0.1:9090:9090"] # it asks for no password, so never further than this
    depends_on:
      server: {condition: service_healthy}

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in .env, as docs/reference/server.md shows}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/preflight/preflight.json
    volumes:
      - ./dashboards/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./dashboards/grafana/preflight.json:/etc/grafana/preflight/preflight.json:ro
      - grafana-data:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"] # its password would cross the network in clear text
    depends_on: [prometheus]

networks:
  database: {internal: true}

volumes:
  agent-state:
  agent-token:
  database:
  grafana-data:
  prometheus-data:
  prometheus-token:
  server-tls:
  site:
