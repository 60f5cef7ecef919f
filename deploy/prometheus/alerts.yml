groups:
  - name: tensorsift
    rules:
      - alert: TensorsiftDown
        expr: up{job="tensorsift"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: TensorsiftNotServing
        expr: tensorsift_serving == 0
        for: 15m # A new host compiles its kernels first.
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails its health check."

      - alert: TensorsiftDeviceLost
        expr: tensorsift_device_up == 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} has failed; restart the server."

      # An error's series begins at 1, which increase() alone would miss.
      - alert: TensorsiftFault
        expr: |
          sum by (instance, code, reason) (
            increase(tensorsift_errors_total{code=~"INTERNAL|DATA_LOSS"}[15m]) > 0
            or (tensorsift_errors_total{code=~"INTERNAL|DATA_LOSS"} unless tensorsift_errors_total offset 15m)
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} answered {{ $labels.code }} ({{ $labels.reason }}); read its log."

      - alert: TensorsiftRefusingCalls
        expr: |
          sum by (instance) (rate(tensorsift_errors_total{code=~"RESOURCE_EXHAUSTED|UNAVAILABLE"}[5m]))
          / sum by (instance) (rate(tensorsift_call_seconds_count[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses over 5% of its calls."

      - alert: TensorsiftMemoryNearlyFull
        expr: tensorsift_memory_bytes{use="stored"} / ignoring (use) tensorsift_memory_limit_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Stored tensors hold over 90% of the budget of {{ $labels.device }} on {{ $labels.instance }}."

      - alert: TensorsiftDiskNearlyFull
        expr: tensorsift_disk_free_bytes / tensorsift_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Under 10% of the disk of {{ $labels.instance }} is free."

      - alert: TensorsiftLongQueue
        expr: histogram_quantile(0.9, rate(tensorsift_queue_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Calls wait over 0.5 s for {{ $labels.device }} on {{ $labels.instance }}."

      - alert: TensorsiftSlowDisk
        expr: histogram_quantile(0.5, rate(tensorsift_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most writes to {{ $labels.instance }} wait over 0.25 s for the disk."
