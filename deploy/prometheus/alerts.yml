# Alert rules for nodes that are scraped at admin.listen's /metrics, under the job name "sandmesh".
groups:
  - name: sandmesh
    rules:
      - alert: SandmeshNodeDown
        expr: up{job="sandmesh"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. If only its node service is down, it still serves the routes that it had."

      - alert: SandmeshServiceNotReady
        expr: sandmesh_service_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.service }} on {{ $labels.instance }} is not ready. Run sandmesh status there."

      - alert: SandmeshPartition
        expr: sandmesh_gossip_live_members / sandmesh_gossip_members <= 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} reaches half of the mesh or less. Run sandmesh doctor there."

      - alert: SandmeshNoHealthyEdge
        expr: sum(sandmesh_edge_healthy) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Every edge is drained or cut off. Run sandmesh nodes."

      - alert: SandmeshCatalogUnwritable
        expr: increase(sandmesh_catalog_refusals_total{reason=~"disk_full|damaged|storage_error|locked"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write its catalog ({{ $labels.reason }}), so its routes are going stale."

      - alert: SandmeshWorkersUnreachable
        # Faults of the apps, such as port_closed, are no fault of the mesh.
        expr: |
          sum by (instance) (rate(sandmesh_edge_errors_total{code=~"worker_unreachable|not_ready"}[5m]))
            / sum by (instance) (rate(sandmesh_edge_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests at {{ $labels.instance }} reach no worker. Run sandmesh explain on one of their URLs."

      - alert: SandmeshHookFailing
        expr: increase(sandmesh_node_hook_runs_total{result="failed"}[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "worker.hook keeps failing on {{ $labels.event }} at {{ $labels.instance }}. The node's log has its output."

      - alert: SandmeshCertificateExpiring
        expr: sandmesh_edge_certificate_overdue_timestamp_seconds < time()
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate at {{ $labels.instance }} is near the end of its life, and has not been replaced. sandmesh cert ls shows the last error."
