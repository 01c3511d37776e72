# Each alert must be quiet after 30 minutes, through which its series are sound or only blip, and
# must fire after 60.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - series: up{job="mq", instance="a"}
        values: 1x30 0x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqNodeUnreachable", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqNodeUnreachable", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_node_ready{job="mq", instance="a"}
        values: 0x3 1x26 0x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqNodeNotReady", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqNodeNotReady", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_cluster_dead_nodes{job="mq", instance="a"}
        values: 0x30 1x29
      - series: mq_cluster_dead_nodes{job="mq", instance="b"}
        values: 0x30 1x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqNodeDown", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqNodeDown", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_cluster_offline_partitions{job="mq", instance="a"}
        values: 0x28 4 0 4x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqPartitionsOffline", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqPartitionsOffline", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_cluster_below_min_isr_partitions{job="mq", instance="a"}
        values: 0x30 2x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqPartitionsBelowMinIsr", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqPartitionsBelowMinIsr", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_cluster_under_replicated_partitions{job="mq", instance="a"}
        values: 0x20 3x39
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqPartitionsUnderReplicated", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqPartitionsUnderReplicated", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_coordinator_active{job="mq", instance="a"}
        values: 1x10 0x49
      - series: mq_coordinator_active{job="mq", instance="b"}
        values: 0x10 1x19 0x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqNoCoordinator", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqNoCoordinator", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_coordinator_store_up{job="mq", instance="a"}
        values: 1x30 0x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqStoreDown", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqStoreDown", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_coordinator_possible_losses{job="mq", instance="a"}
        values: 0x30 1x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqPossibleDataLoss", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqPossibleDataLoss", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_cluster_elections_total{job="mq", instance="a"}
        values: 0x10 5000x19 5001+1x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqElectionsFrequent", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqElectionsFrequent", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_faulty_replicas{job="mq", instance="a"}
        values: 0x30 1x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqReplicaFaulty", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqReplicaFaulty", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_disk_free_bytes{job="mq", instance="a"}
        values: 170x30 150x29
      - series: mq_disk_reserve_bytes{job="mq", instance="a"}
        values: 10x60
      - series: mq_disk_size_bytes{job="mq", instance="a"}
        values: 1000x60
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqDiskLow", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqDiskLow", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_disk_free_bytes{job="mq", instance="a"}
        values: 11x30 10x29
      - series: mq_disk_reserve_bytes{job="mq", instance="a"}
        values: 10x60
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqDiskFull", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqDiskFull", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="critical"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_process_start_time_seconds{job="mq", instance="a", process="router"}
        values: 0x25 1500x4 1800+60x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqProcessRestarting", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqProcessRestarting", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", process="router", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_produce_duration_seconds_bucket{job="mq", instance="a", le="0.25"}
        values: 0+100x30 3050+50x29
      - series: mq_produce_duration_seconds_bucket{job="mq", instance="a", le="1.0"}
        values: 0+100x60
      - series: mq_produce_duration_seconds_bucket{job="mq", instance="a", le="+Inf"}
        values: 0+100x60
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqProduceSlow", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqProduceSlow", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_ring_fill_ratio{job="mq", instance="a", shard="0", ring="requests"}
        values: 0x27 1 0 1 0.9x29
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqRingFull", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqRingFull", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", ring="requests", shard="0", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_errors_total{job="mq", instance="a", error="Busy"}
        values: 0x30 600+600x29
      - series: mq_errors_total{job="mq", instance="a", error="NotLeader"}
        values: 0+600x60
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqRequestsTurnedAway", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqRequestsTurnedAway", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", error="Busy", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_group_lag_seconds{job="mq", instance="a", group="g", topic="t"}
        values: 1x30 400x26 stale
      - series: mq_group_lag_seconds{job="mq", instance="b", group="g", topic="t"}
        values: _x58 400x2
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqGroupLagging", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqGroupLagging", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", group="g", topic="t", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_coordinator_active{job="mq", instance="a"}
        values: 1x60
      - series: mq_group_lag_age_seconds{job="mq", instance="a"}
        values: 1x30 stale
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqLagUnknown", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqLagUnknown", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", severity="warning"}', value: 1}]

  - interval: 1m
    input_series:
      - series: mq_short_of_files{job="mq", instance="a", shard="0"}
        values: 0x57 1 0
    promql_expr_test:
      - {expr: 'ALERTS{alertname="MqOutOfFiles", alertstate="firing"}', eval_time: 30m}
      - expr: sum without (alertname, alertstate) (ALERTS{alertname="MqOutOfFiles", alertstate="firing"})
        eval_time: 60m
        exp_samples: [{labels: '{job="mq", instance="a", shard="0", severity="warning"}', value: 1}]
