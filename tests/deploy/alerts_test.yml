# For `promtool test rules`. Each case lists every alert that fires, so a false alarm fails it too.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: two servers that repeat a healthy fleet's gauges raise nothing
    interval: 1m
    input_series:
      - {series: 'up{job="preflight",instance="a"}', values: 1x30}
      - {series: 'preflight_leader{instance="a"}', values: 1x9 0x20}
      - {series: 'preflight_leader{instance="b"}', values: 0x10 1x19}
      - {series: 'preflight_nodes{instance="a",state="healthy"}', values: 92x30}
      - {series: 'preflight_nodes{instance="a",state="unknown"}', values: 4x30}
      - {series: 'preflight_nodes{instance="b",state="unknown"}', values: 4x30}
      - {series: 'preflight_failing_nodes{instance="a",check="rdma.link"}', values: 4x30}
      - {series: 'preflight_failing_nodes{instance="b",check="rdma.link"}', values: 4x30}
      - {series: 'preflight_drain_budget_used{instance="a",span="total"}', values: 4x30}
      - {series: 'preflight_drain_budget_used{instance="b",span="total"}', values: 4x30}
      - {series: 'preflight_drain_budget_limit{instance="a",span="total"}', values: 10x30}
      - {series: 'preflight_drain_budget_tripped{instance="a"}', values: 0x30}
      - {series: 'preflight_drains{instance="a",status="undrained"}', values: 4x30}
      - {series: 'preflight_nodes_in_repair{instance="a"}', values: 2x30}
      - {series: 'preflight_unfinished_repairs{instance="a",status="timed-out"}', values: 0x30}
      - {series: 'preflight_faults_not_drained{instance="a"}', values: 0x30}
      - {series: 'preflight_slurm_up{instance="a"}', values: 1x30}
      - {series: 'preflight_alerts{instance="a"}', values: 0x30}
      - {series: 'preflight_benchmark_coverage{instance="a",status="recent"}', values: 96x30}
      - {series: 'preflight_benchmark_coverage{instance="a",status="overdue"}', values: 0x30}
      - {series: 'preflight_stragglers{instance="a",confirmed="false"}', values: 2x30}
      - {series: 'preflight_analysis_lag_seconds{instance="a"}', values: 30x30}
      - {series: 'preflight_tls_expiry_timestamp_seconds{instance="a"}', values: 2000000x30}
      - {series: 'preflight_http_requests_total{instance="a",status="2xx"}', values: 0+1000x30}
      - {series: 'preflight_http_requests_total{instance="a",status="5xx"}', values: 0+1x30}
      - series: 'preflight_http_request_duration_seconds_bucket{route="/api/v1/admission",le="0.05"}'
        values: 0+100x30
      - series: 'preflight_http_request_duration_seconds_bucket{route="/api/v1/admission",le="+Inf"}'
        values: 0+100x30
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}

  - name: every fault raises its alert, once however many servers repeat it
    interval: 1m
    input_series:
      - {series: 'up{job="preflight",instance="c"}', values: 0x30}
      - {series: 'preflight_database_writable{instance="a"}', values: 0x30}
      - {series: 'preflight_leader{instance="a"}', values: 0x30}
      - {series: 'preflight_leader{instance="b"}', values: 0x30}
      - {series: 'preflight_nodes{instance="a",state="healthy"}', values: 94x30}
      - {series: 'preflight_nodes{instance="b",state="healthy"}', values: 94x30}
      - {series: 'preflight_nodes{instance="a",state="unknown"}', values: 6x30}
      - {series: 'preflight_failing_nodes{instance="a",check="rdma.link"}', values: 6x30}
      - {series: 'preflight_failing_nodes{instance="a",check="gpu.ecc"}', values: 1x30}
      - {series: 'preflight_drain_budget_used{instance="a",span="total"}', values: 9x30}
      - {series: 'preflight_drain_budget_limit{instance="a",span="total"}', values: 10x30}
      - {series: 'preflight_drain_budget_tripped{instance="a"}', values: 1x30}
      - {series: 'preflight_drain_budget_tripped{instance="b"}', values: 1x30}
      - {series: 'preflight_drains{instance="a",status="undrained"}', values: 4x30}
      - {series: 'preflight_unfinished_repairs{instance="a",status="timed-out"}', values: 1x30}
      - {series: 'preflight_unfinished_repairs{instance="b",status="timed-out"}', values: 1x30}
      - {series: 'preflight_unfinished_repairs{instance="a",status="aborted"}', values: 1x30}
      - {series: 'preflight_faults_not_drained{instance="a"}', values: 1x30}
      - {series: 'preflight_slurm_up{instance="a"}', values: 0x30}
      - {series: 'preflight_alerts{instance="a"}', values: 1x30}
      - {series: 'preflight_benchmark_coverage{instance="a",status="overdue"}', values: 1x30}
      - {series: 'preflight_benchmark_coverage{instance="b",status="overdue"}', values: 1x30}
      - {series: 'preflight_stragglers{instance="a",confirmed="true"}', values: 2x30}
      - {series: 'preflight_analysis_lag_seconds{instance="a"}', values: 0+60x30}
      - {series: 'preflight_tls_expiry_timestamp_seconds{instance="a"}', values: 86400x30}
      - {series: 'preflight_http_requests_total{instance="a",status="2xx"}', values: 0+1000x30}
      - {series: 'preflight_http_requests_total{instance="a",status="5xx"}', values: 0+100x30}
      - series: 'preflight_http_request_duration_seconds_bucket{route="/api/v1/admission",le="1.0"}'
        values: 0+90x30
      - series: 'preflight_http_request_duration_seconds_bucket{route="/api/v1/admission",le="+Inf"}'
        values: 0+100x30
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="PreflightDrainBudgetTripped"}', value: 1}
          - {labels: '{alertname="PreflightDrainBudgetNearlySpent"}', value: 1}
          - {labels: '{alertname="PreflightFaultsNotDrained"}', value: 1}
          - {labels: '{alertname="PreflightRepairUnfinished"}', value: 1}
          - {labels: '{alertname="PreflightSlurmUnreachable"}', value: 1}
          - {labels: '{alertname="PreflightCheckFailingWidely"}', value: 1}
          - {labels: '{alertname="PreflightNodesSilent"}', value: 1}
          - {labels: '{alertname="PreflightBenchmarksOverdue"}', value: 1}
          - {labels: '{alertname="PreflightSharedLoss"}', value: 1}
          - {labels: '{alertname="PreflightStragglers"}', value: 1}
          - {labels: '{alertname="PreflightServerDown"}', value: 1}
          - {labels: '{alertname="PreflightCannotWrite"}', value: 1}
          - {labels: '{alertname="PreflightNoLeader"}', value: 1}
          - {labels: '{alertname="PreflightAnalysisStale"}', value: 1}
          - {labels: '{alertname="PreflightServerErrors"}', value: 1}
          - {labels: '{alertname="PreflightAdmissionSlow"}', value: 1}
          - {labels: '{alertname="PreflightCertificateExpiring"}', value: 1}

  - name: an API server that is down raises Kubernetes' alert, and not Slurm's
    interval: 1m
    input_series:
      - {series: 'preflight_kubernetes_up{instance="a"}', values: 1x19 0x10}
      - {series: 'preflight_kubernetes_up{instance="b"}', values: 1x19 0x10}
      - {series: 'preflight_faults_not_drained{instance="a"}', values: 1x30}
      - {series: 'preflight_drains{instance="a",status="undrained"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 19m
        exp_samples:
          - {labels: '{alertname="PreflightFaultsNotDrained"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="PreflightFaultsNotDrained"}', value: 1}
          - {labels: '{alertname="PreflightKubernetesUnreachable"}', value: 1}
