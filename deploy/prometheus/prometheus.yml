# The configuration that docker-compose.yml uses. For your own Prometheus, copy the job and alerts.yml.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: preflight # the alerts and the dashboard rely on this name
    authorization:
      credentials_file: /tokens/prometheus/token # from `preflight token create --role reader`
    scheme: https
    tls_config: {ca_file: /tokens/prometheus/ca.pem}
    static_configs:
      - targets: ["server:8420"] # each server process, and not a load balancer
