# Example Prometheus alerts for `moe-jax serve`. Take the thresholds from your own model's profile.
groups:
  - name: moe-jax
    rules:
      - alert: RouterCollapsed
        expr: expert_utilization_entropy < on (instance, job) group_left expert_collapse_entropy
        for: 10m
        annotations:
          summary: "Layer {{ $labels.layer }} sends nearly all tokens to a few experts"
      - alert: LoadImbalanced
        expr: router_load_imbalance > 8
        for: 30m
        annotations:
          summary: "An expert of layer {{ $labels.layer }} has over 9 times an even load"
      - alert: StalledOnDisk
        expr: rate(disk_stall_seconds_total[5m]) > 0.8
        for: 10m
        annotations:
          summary: "The server mostly waits for experts; raise --expert_memory"
      - alert: ExpertReadsFail
        expr: increase(disk_failed_reads_total[5m]) > 0
        annotations:
          summary: "Experts cannot be read from the checkpoint"
      - alert: ExpertIsOut
        expr: expert_breaker_open > 0
        for: 1m
        annotations:
          summary: "An expert of layer {{ $labels.layer }} is broken, and a reload has not mended it"
      - alert: ExpertsKeepBreaking
        expr: increase(expert_breaker_trips_total[1h]) > 2
        annotations:
          summary: "Experts break in memory; suspect the hardware"
      - alert: RolledBack
        expr: rollout_status{status="rolled back"} == 1
        annotations:
          summary: "A rollout has been taken back; `moe-jax rollout status` says why"
