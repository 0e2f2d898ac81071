# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a broken app pages nobody, and a broken backhaul does
    interval: 1m
    input_series:
      - {series: 'sandmesh_edge_requests_total{instance="ams",status="5xx"}', values: 0+100x15}
      - {series: 'sandmesh_edge_errors_total{instance="ams",code="port_closed"}', values: 0+100x15}
      - {series: 'sandmesh_edge_requests_total{instance="sjc",status="5xx"}', values: 0+100x15}
      - {series: 'sandmesh_edge_errors_total{instance="sjc",code="worker_unreachable"}', values: 0+10x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: SandmeshWorkersUnreachable
        exp_alerts:
          - exp_labels: {instance: sjc, severity: critical}
            exp_annotations:
              summary: "Over 5% of the requests at sjc reach no worker. Run sandmesh explain on one of their URLs."

  - name: only the smaller side of a partition alerts
    interval: 1m
    input_series:
      - {series: 'sandmesh_gossip_members{instance="ams"}', values: 6x5}
      - {series: 'sandmesh_gossip_live_members{instance="ams"}', values: 4x5}
      - {series: 'sandmesh_gossip_members{instance="sjc"}', values: 6x5}
      - {series: 'sandmesh_gossip_live_members{instance="sjc"}', values: 2x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: SandmeshPartition
        exp_alerts:
          - exp_labels: {instance: sjc, severity: critical}
            exp_annotations:
              summary: "sjc reaches half of the mesh or less. Run sandmesh doctor there."

  - name: a short-lived certificate alerts only once it is overdue
    interval: 5m
    input_series:
      - {series: 'sandmesh_edge_certificate_expiry_timestamp_seconds{instance="ams"}', values: 14400x60}
      - {series: 'sandmesh_edge_certificate_overdue_timestamp_seconds{instance="ams"}', values: 7200x60}
    alert_rule_test:
      - eval_time: 90m
        alertname: SandmeshCertificateExpiring
      - eval_time: 190m
        alertname: SandmeshCertificateExpiring
        exp_alerts:
          - exp_labels: {instance: ams, severity: warning}
            exp_annotations:
              summary: "A certificate at ams is near the end of its life, and has not been replaced. sandmesh cert ls shows the last error."
