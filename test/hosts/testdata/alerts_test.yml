# For `promtool test rules`: every alert fires for the host "bad", and none for "good".
rule_files: [../../../monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="bad", job="cni"}', values: 1 0x60}
      - {series: 'up{instance="good", job="cni"}', values: 1x60}
      - {series: 'up{instance="good", job="other"}', values: 0x60}
      - {series: 'nomad_bridge_cni_agent_healthy{instance="bad", job="cni"}', values: 0x60}
      - {series: 'nomad_bridge_cni_agent_healthy{instance="good", job="cni"}', values: 1x57 0x3}
      - {series: 'nomad_bridge_cni_agent_backoff_seconds{instance="bad"}', values: 30x60}
      - {series: 'nomad_bridge_cni_agent_backoff_seconds{instance="good"}', values: 0x58 1 0}
      - {series: 'nomad_bridge_cni_repairs_total{instance="bad", by="agent"}', values: 0+1x60}
      - {series: 'nomad_bridge_cni_repairs_total{instance="good", by="agent"}', values: 0x30 6x30}
      - {series: 'nomad_bridge_cni_drift{instance="bad", kind="missing"}', values: 4x60}
      - {series: 'nomad_bridge_cni_drift{instance="good", kind="missing"}', values: 0x58 4 4}
      - {series: 'nomad_bridge_cni_findings{instance="bad", code="pool-full", severity="error"}', values: 1x60}
      - {series: 'nomad_bridge_cni_findings{instance="good", code="link-speed", severity="warning"}', values: 1x60}
      - {series: 'nomad_bridge_cni_call_failures_total{instance="bad", command="ADD", code="104"}', values: 0x55 3x5}
      - {series: 'nomad_bridge_cni_call_failures_total{instance="good", command="ADD", code="11"}', values: 0x55 1x5}
      - {series: 'nomad_bridge_cni_call_duration_seconds_bucket{instance="bad", command="ADD", le="5"}', values: 0x60}
      - {series: 'nomad_bridge_cni_call_duration_seconds_bucket{instance="bad", command="ADD", le="10"}', values: 0+1x60}
      - {series: 'nomad_bridge_cni_call_duration_seconds_bucket{instance="bad", command="ADD", le="+Inf"}', values: 0+1x60}
      - {series: 'nomad_bridge_cni_call_duration_seconds_bucket{instance="good", command="ADD", le="5"}', values: 0+1x60}
      - {series: 'nomad_bridge_cni_call_duration_seconds_bucket{instance="good", command="ADD", le="+Inf"}', values: 0+1x60}
      - {series: 'nomad_bridge_cni_pool_addresses{instance="bad"}', values: 253x60}
      - {series: 'nomad_bridge_cni_pool_leased_addresses{instance="bad"}', values: 240x60}
      - {series: 'nomad_bridge_cni_pool_addresses{instance="good"}', values: 253x60}
      - {series: 'nomad_bridge_cni_pool_leased_addresses{instance="good"}', values: 200x60}
      - {series: 'nomad_bridge_cni_admin_rules_lost{instance="bad", chain="CNI-ADMIN"}', values: 2x60}
      - {series: 'nomad_bridge_cni_admin_rules_lost{instance="good", chain="CNI-ADMIN"}', values: 0x60}
      - {series: 'nomad_bridge_cni_cluster_problems{instance="bad", network="mesh", kind="access"}', values: 1x60}
      - {series: 'nomad_bridge_cni_cluster_problems{instance="good", network="mesh", kind="servers"}', values: 0x56 1x4}
      - {series: 'nomad_bridge_cni_policy_outside_allocations{instance="bad"}', values: 0x59 1}
      - {series: 'nomad_bridge_cni_policy_outside_allocations{instance="good"}', values: 0x60}
      - {series: 'nomad_bridge_cni_policy_allocations_checked{instance="bad"}', values: 0x60}
      - {series: 'nomad_bridge_cni_policy_allocations_checked{instance="good"}', values: 1x55 0x5}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 60m
        exp_samples:
          - {labels: '{instance="bad"}', value: 13}
