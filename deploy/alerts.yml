# Starter alerts for Prometheus; docs/operations/monitoring.md explains the metrics.
# They expect one job for each cluster, with a name that begins with "mq".
# After a change, run: promtool test rules alerts.test.yml
groups:
  - name: mq
    rules:
      - alert: MqNodeUnreachable
        expr: up{job=~"mq.*"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: "Check the machine and the service. `mq cluster health` tells what depends on it."

      - alert: MqNodeNotReady
        expr: mq_node_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not serving"
          description: "Its /ready page and its log give the reason."

      - alert: MqNodeDown
        expr: max by (job) (mq_cluster_dead_nodes) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Nodes down: {{ $value }}"
          description: "`mq cluster health` names them."

      - alert: MqPartitionsOffline
        expr: max by (job) (mq_cluster_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Partitions without a leader: {{ $value }}"
          description: "They take no reads or writes. `mq cluster health` names the nodes to bring back."

      - alert: MqPartitionsBelowMinIsr
        expr: max by (job) (mq_cluster_below_min_isr_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Partitions below their minimum ISR: {{ $value }}"
          description: "They refuse writes with acks=all. `mq cluster health` names the nodes to bring back."

      - alert: MqPartitionsUnderReplicated
        expr: max by (job) (mq_cluster_under_replicated_partitions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Under-replicated partitions: {{ $value }}"
          description: "A node is down or slow, or replicas are being moved. See `mq cluster health`."

      - alert: MqNoCoordinator
        expr: max by (job) (mq_coordinator_active) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator is active"
          description: "Nothing can fail over, and groups cannot commit. Check the store."

      - alert: MqStoreDown
        expr: mq_coordinator_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator cannot reach its store"
          description: "Nothing can fail over until etcd, or the SQLite file, is back."

      - alert: MqPossibleDataLoss
        expr: max by (job) (mq_coordinator_possible_losses) > 0
        labels: {severity: critical}
        annotations:
          summary: "Acknowledged records may have been lost"
          description: "`mq cluster acknowledge` lists the partitions, and ends this alert."

      - alert: MqElectionsFrequent
        expr: max by (job) (changes(mq_cluster_elections_total[30m])) > 20
        labels: {severity: warning}
        annotations:
          summary: "Leaders keep changing"
          description: "A node keeps failing or losing touch. The coordinator's log names it."

      - alert: MqReplicaFaulty
        expr: mq_faulty_replicas > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a damaged or failed log"
          description: "`mq cluster health` names the file, and the remedy."

      - alert: MqDiskLow
        expr: (mq_disk_free_bytes - mq_disk_reserve_bytes) / mq_disk_size_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has under 15% of its disk left"
          description: "Lower a retention, or add a node and rebalance."

      - alert: MqDiskFull
        expr: mq_disk_free_bytes <= mq_disk_reserve_bytes or on (job, instance) max by (job, instance) (mq_disk_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down to its reserve of disk space"
          description: "It takes no records until some is freed. `mq cluster health` tells which partitions refuse writes."

      - alert: MqOutOfFiles
        expr: max_over_time(mq_short_of_files[5m]) > 0 or max_over_time(mq_too_many_connections[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has run out of file descriptors"
          description: "Raise its hard limit on open files, and restart it."

      - alert: MqProcessRestarting
        expr: changes(mq_process_start_time_seconds[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.process }} on {{ $labels.instance }} keeps restarting"
          description: "The node's log has the cause."

      - alert: MqProduceSlow
        expr: >-
          histogram_quantile(0.99,
          sum by (job, instance, le) (rate(mq_produce_duration_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over 250 ms for 1% of writes"
          description: "Look at its disk and at its followers, and at `mq top`."

      - alert: MqRingFull
        expr: avg_over_time(mq_ring_fill_ratio[5m]) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The ring of {{ $labels.ring }} of shard {{ $labels.shard }} on {{ $labels.instance }} stays full"
          description: "For requests the shard is the limit, and for replies the router. Spread the load."

      - alert: MqRequestsTurnedAway
        expr: rate(mq_errors_total{error="Busy"}[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps answering Busy"
          description: "Clients retry, and so slow down. `mq top` shows the hot partitions."

      - alert: MqGroupLagging
        expr: max by (job, group, topic) (mq_group_lag_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is over 5 minutes behind in {{ $labels.topic }}"
          description: "`mq group describe` shows the partitions, and any record that it is stuck at."

      - alert: MqLagUnknown
        expr: mq_coordinator_active == 1 unless mq_group_lag_age_seconds < 600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Group lag is not being measured"
          description: "MqGroupLagging cannot fire. See `mq cluster health`."
