# In each case the instance "bad" must alert and "good" must not.
rule_files: [../../deploy/prometheus/alerts.yml]
evaluation_interval: 1m

tests:
  - name: down, as against restarted
    input_series:
      - {series: 'up{job="tensorsift", instance="bad"}', values: 1 0x10}
      - {series: 'up{job="tensorsift", instance="good"}', values: 1x4 0 1x5}
    promql_expr_test:
      - expr: &firing sum by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples: [{labels: '{alertname="TensorsiftDown", instance="bad"}', value: 1}]

  - name: not serving, as against compiling
    input_series:
      - {series: 'tensorsift_serving{instance="bad"}', values: 0x20}
      - {series: 'tensorsift_serving{instance="good"}', values: 1x10 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="TensorsiftNotServing", instance="bad"}', value: 1}]

  - name: a lost device
    input_series:
      - {series: 'tensorsift_device_up{instance="bad", device="cuda:0"}', values: 1 0}
      - {series: 'tensorsift_device_up{instance="good", device="cuda:0"}', values: 1 1}
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples: [{labels: '{alertname="TensorsiftDeviceLost", instance="bad"}', value: 1}]

  - name: a first fault and a later one, as against an old one and a caller's mistake
    input_series:
      - {series: 'tensorsift_errors_total{instance="bad", code="DATA_LOSS"}', values: _x25 1x5}
      - {series: 'tensorsift_errors_total{instance="bad", code="INTERNAL"}', values: 1x25 2x5}
      - {series: 'tensorsift_errors_total{instance="good", code="INTERNAL"}', values: 1x30}
      - {series: 'tensorsift_errors_total{instance="good", code="NOT_FOUND"}', values: _x25 1+9x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples: [{labels: '{alertname="TensorsiftFault", instance="bad"}', value: 2}]

  - name: refusals
    input_series:
      - {series: 'tensorsift_call_seconds_count{instance="bad"}', values: 0+100x15}
      - {series: 'tensorsift_errors_total{instance="bad", code="RESOURCE_EXHAUSTED"}', values: 0+10x15}
      - {series: 'tensorsift_call_seconds_count{instance="good"}', values: 0+100x15}
      - {series: 'tensorsift_errors_total{instance="good", code="RESOURCE_EXHAUSTED"}', values: 0+1x15}
      - {series: 'tensorsift_errors_total{instance="good", code="NOT_FOUND"}', values: 0+50x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples: [{labels: '{alertname="TensorsiftRefusingCalls", instance="bad"}', value: 1}]

  - name: full memory and disk, as against a full buffer pool
    input_series:
      - {series: 'tensorsift_memory_bytes{instance="bad", device="cpu", use="stored"}', values: 95x10}
      - {series: 'tensorsift_memory_limit_bytes{instance="bad", device="cpu"}', values: 100x10}
      - {series: 'tensorsift_disk_free_bytes{instance="bad"}', values: 5x10}
      - {series: 'tensorsift_disk_size_bytes{instance="bad"}', values: 100x10}
      - {series: 'tensorsift_memory_bytes{instance="good", device="cpu", use="stored"}', values: 5x10}
      - {series: 'tensorsift_memory_bytes{instance="good", device="cpu", use="pooled"}', values: 95x10}
      - {series: 'tensorsift_memory_limit_bytes{instance="good", device="cpu"}', values: 100x10}
      - {series: 'tensorsift_disk_free_bytes{instance="good"}', values: 20x10}
      - {series: 'tensorsift_disk_size_bytes{instance="good"}', values: 100x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="TensorsiftMemoryNearlyFull", instance="bad"}', value: 1}
          - {labels: '{alertname="TensorsiftDiskNearlyFull", instance="bad"}', value: 1}

  - name: long waits
    input_series:
      - {series: 'tensorsift_queue_seconds_bucket{instance="bad", le="0.5"}', values: 0+8x15}
      - {series: 'tensorsift_queue_seconds_bucket{instance="bad", le="1"}', values: 0+10x15}
      - {series: 'tensorsift_queue_seconds_bucket{instance="bad", le="+Inf"}', values: 0+10x15}
      - {series: 'tensorsift_sync_seconds_bucket{instance="bad", le="0.25"}', values: 0+4x15}
      - {series: 'tensorsift_sync_seconds_bucket{instance="bad", le="1"}', values: 0+10x15}
      - {series: 'tensorsift_sync_seconds_bucket{instance="bad", le="+Inf"}', values: 0+10x15}
      - {series: 'tensorsift_queue_seconds_bucket{instance="good", le="0.5"}', values: 0+10x15}
      - {series: 'tensorsift_queue_seconds_bucket{instance="good", le="+Inf"}', values: 0+10x15}
      - {series: 'tensorsift_sync_seconds_bucket{instance="good", le="0.25"}', values: 0+8x15}
      - {series: 'tensorsift_sync_seconds_bucket{instance="good", le="+Inf"}', values: 0+10x15}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TensorsiftLongQueue", instance="bad"}', value: 1}
          - {labels: '{alertname="TensorsiftSlowDisk", instance="bad"}', value: 1}
