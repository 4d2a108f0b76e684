# Every server process repeats the fleet's gauges, so those are read with max, never sum.
# `without (instance)` keeps any label that tells one cluster from another.
groups:
  - name: preflight-fleet
    rules:
      - alert: PreflightDrainBudgetTripped
        expr: max without (instance) (preflight_drain_budget_tripped) == 1
        labels: {severity: critical}
        annotations:
          summary: The drain budget has tripped, and faulty nodes stay in service
          description: Find the cause with `preflight drains`, then run `preflight drains --reset`.

      - alert: PreflightDrainBudgetNearlySpent
        expr: >-
          max without (instance) (preflight_drain_budget_used{span="total"})
          / max without (instance) (preflight_drain_budget_limit{span="total"} > 0) >= 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Drained nodes take up {{ $value | humanizePercentage }} of the drain budget
          description: Repair and release the nodes that `preflight drains` lists.

      - alert: PreflightFaultsNotDrained
        expr: >-
          max without (instance) (preflight_faults_not_drained) > 0
          and max without (instance) (preflight_slurm_up or preflight_kubernetes_up)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Faulty nodes that are not drained: {{ $value }}"
          description: "`preflight drains` shows why each one is not drained."

      - alert: PreflightRepairUnfinished
        expr: sum without (status) (max without (instance) (preflight_unfinished_repairs)) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Drained nodes whose repair timed out or was aborted: {{ $value }}"
          description: "`preflight drains` shows what was tried on each one, and how it ended."

      - alert: PreflightSlurmUnreachable
        expr: max without (instance) (preflight_slurm_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server cannot use scontrol, so it cannot drain or undrain nodes
          description: "`preflight drains` shows the error."

      - alert: PreflightKubernetesUnreachable
        expr: max without (instance) (preflight_kubernetes_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The server cannot use the Kubernetes API, so it cannot add or remove its taint
          description: "`preflight drains` shows the error."

      - alert: PreflightCheckFailingWidely
        expr: >-
          max without (instance) (preflight_failing_nodes) >= 3
          and max without (instance) (preflight_failing_nodes) / ignoring (check) group_left
          sum without (state) (max without (instance) (preflight_nodes)) >= 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.check }} fails on {{ $value }} nodes"
          description: Look for one cause, such as a switch, an update or a wrong profile.

      - alert: PreflightNodesSilent
        expr: >-
          max without (instance, state) (preflight_nodes{state="unknown"})
          / sum without (state) (max without (instance) (preflight_nodes)) >= 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of nodes have stopped reporting"
          description: Run `preflight doctor` on a node that `preflight status` shows as unknown.

      - alert: PreflightBenchmarksOverdue
        expr: max without (instance, status) (preflight_benchmark_coverage{status="overdue"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes with no recent benchmark, whose speed is not known: {{ $value }}"
          description: "`preflight status` names them. On Slurm, `preflight sweep` measures them."

      - alert: PreflightSharedLoss
        expr: max without (instance) (preflight_alerts) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A switch or the fabric is at fault, or many nodes have slowed together
          description: No node is blocked for it. See `preflight stragglers`.

      - alert: PreflightStragglers
        expr: max without (instance, confirmed) (preflight_stragglers{confirmed="true"}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Nodes that were slow in two runs: {{ $value }}"
          description: Run `preflight stragglers` to see which parts are slow.

  - name: preflight-server
    rules:
      - alert: PreflightServerDown
        expr: up{job="preflight"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The server or its database is down, or Prometheus's token was revoked.

      - alert: PreflightCannotWrite
        expr: preflight_database_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot store reports, so jobs start unchecked"
          description: See its log. A full disk or a read-only database is the usual cause.

      - alert: PreflightNoLeader
        expr: max without (instance) (preflight_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server process is the leader, so nothing is analysed, drained or undrained
          description: See the servers' logs, and check that Prometheus scrapes every one.

      - alert: PreflightAnalysisStale
        expr: max without (instance) (preflight_analysis_lag_seconds) > 120
        labels: {severity: warning}
        annotations:
          summary: Benchmarks have waited {{ $value | humanizeDuration }} to be compared
          description: See the log of the server process that is the leader.

      - alert: PreflightServerErrors
        expr: >-
          sum without (method, route, status) (rate(preflight_http_requests_total{status="5xx"}[5m]))
          / sum without (method, route, status) (rate(preflight_http_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of requests"
          description: See its log. A full disk or a lost database is the usual cause.

      - alert: PreflightAdmissionSlow
        expr: >-
          histogram_quantile(0.99, sum without (instance, method, route)
          (rate(preflight_http_request_duration_seconds_bucket{route="/api/v1/admission"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 1% of admission requests take over {{ $value | humanizeDuration }}
          description: On Slurm, after 2 s the controller's hook lets the job start unchecked.

      - alert: PreflightCertificateExpiring
        expr: preflight_tls_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: The certificate of {{ $labels.instance }} expires in {{ $value | humanizeDuration }}
          description: Renew it and restart the server, or agents will be unable to report.
