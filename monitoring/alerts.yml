# Prometheus alert rules for nomad-bridge-agent. docs/monitoring.md describes the metrics.
groups:
  - name: nomad-bridge-cni
    rules:
      - alert: NomadBridgeAgentDown
        # This finds the agent's targets under whatever job name they are scraped.
        expr: up == 0 and on (job, instance) last_over_time(nomad_bridge_cni_agent_healthy[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer
          description: A firewall reload there would now cut containers off. See `systemctl status nomad-bridge-agent`.

      - alert: NomadBridgeAgentUnhealthy
        expr: nomad_bridge_cni_agent_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot mend or measure the host, or take part in its cluster network
          description: Its /healthz page and its log have the reason.

      - alert: NomadBridgeRepairsUndone
        expr: max_over_time(nomad_bridge_cni_agent_backoff_seconds[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A program on {{ $labels.instance }} keeps undoing the agent's repairs
          description: Containers are cut off or unguarded between repairs. The agent's log says what is undone.

      - alert: NomadBridgeFrequentRepairs
        expr: increase(nomad_bridge_cni_repairs_total{by="agent"}[1h]) > 30
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} mends the host every few minutes
          description: "`nomad-bridge-cni history` shows what breaks, and when."

      - alert: NomadBridgeDrift
        expr: nomad_bridge_cni_drift > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has drift of the kind {{ $labels.kind }} that is not mended"
          description: "`nomad-bridge-cni repair` says what stands in the way."

      - alert: NomadBridgeDoctorError
        expr: nomad_bridge_cni_findings{severity="error"} > 0
        for: 20m
        labels: {severity: critical}
        annotations:
          summary: doctor finds {{ $labels.code }} on {{ $labels.instance }}
          description: "`nomad-bridge-cni doctor` prints the cause and the fix."

      - alert: NomadBridgeCallsFailing
        # Nomad tries an ADD three times, so this is one allocation that did not start.
        expr: sum without (code) (increase(nomad_bridge_cni_call_failures_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.command }} calls fail on {{ $labels.instance }}"
          description: "`nomad-bridge-cni history` has each error."

      - alert: NomadBridgeCallsSlow
        expr: histogram_quantile(0.9, rate(nomad_bridge_cni_call_duration_seconds_bucket[15m])) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.command }} calls on {{ $labels.instance }} take over 5 s"
          description: Nomad makes one call at a time, so every allocation on the node waits.

      - alert: NomadBridgePoolNearlyFull
        expr: nomad_bridge_cni_pool_leased_addresses / nomad_bridge_cni_pool_addresses > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.subnet }} of network {{ $labels.network }} on {{ $labels.instance }} is over 90% leased"
          description: Widen the range before an ADD finds it full.

      - alert: NomadBridgeAdminRulesLost
        expr: nomad_bridge_cni_admin_rules_lost > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A flush on {{ $labels.instance }} has taken your own rules from {{ $labels.chain }}
          description: They cannot be put back, so nothing is forwarded for containers. `nomad-bridge-cni doctor` lists them.

      - alert: NomadBridgeClusterProblem
        expr: nomad_bridge_cni_cluster_problems > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a problem of the kind {{ $labels.kind }} in cluster network {{ $labels.network }}"
          description: "`nomad-bridge-agent nodes` prints the cause and the fix."

      - alert: NomadBridgePolicyBypassed
        expr: nomad_bridge_cni_policy_outside_allocations > 0
        labels: {severity: critical}
        annotations:
          summary: Allocations of a limited namespace run outside the policy on {{ $labels.instance }}
          description: "`nomad-bridge-cni doctor` names them, and says how each gets round {{ $labels.file }}."

      - alert: NomadBridgePolicyUnchecked
        expr: nomad_bridge_cni_policy_allocations_checked == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot see whether allocations run outside the policy
          description: "`nomad-bridge-cni doctor` says what it lacks."
