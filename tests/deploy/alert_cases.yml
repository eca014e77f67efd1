# For `promtool test rules`.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - name: one gateway that is cut off does not mean that no allocator leads
    interval: 1m
    input_series:
      - series: slotbus_pool_has_leader{pool="p", instance="a"}
        values: 0x20
      - series: slotbus_pool_has_leader{pool="p", instance="b"}
        values: 1x10 0x10
    alert_rule_test:
      - {eval_time: 9m, alertname: SlotbusNoLeader}
      - eval_time: 13m
        alertname: SlotbusNoLeader
        exp_alerts:
          - exp_labels: {pool: p, severity: critical}
            exp_annotations:
              summary: Nothing is granted or released. Check Kafka, then the allocators' logs.

  - name: the last lag of a deposed allocator does not count
    interval: 1m
    input_series:
      - series: slotbus_allocator_lag_records{instance="a", topic="requests"}
        values: 5000x20
      - series: slotbus_allocator_leader{instance="a"}
        values: 1x10 0x10
    alert_rule_test:
      - eval_time: 9m
        alertname: SlotbusAllocatorBehind
        exp_alerts:
          - exp_labels: {topic: requests, severity: warning}
            exp_annotations: {summary: The leader is 5000 records behind on requests.}
      - {eval_time: 13m, alertname: SlotbusAllocatorBehind}

  - name: idle cards matter only while requests wait
    interval: 1m
    input_series:
      - series: slotbus_pool_cards{pool="p", model="T4", state="idle"}
        values: 2x200
      - series: slotbus_pool_queued{pool="p", reason="busy"}
        values: 0x100 3x100
    alert_rule_test:
      - {eval_time: 90m, alertname: SlotbusIdleLeases}
      - eval_time: 170m
        alertname: SlotbusIdleLeases
        exp_alerts:
          - exp_labels: {pool: p, model: T4, severity: info}
            exp_annotations: {summary: Leased T4 cards do nothing while requests wait.}

  - name: a failure that repeats is reported, and a single one is not
    interval: 1m
    input_series:
      - series: slotbus_failures_total{instance="a", activity="updating a row"}
        values: 0+3x30
      - series: slotbus_failures_total{instance="b", activity="updating a row"}
        values: 0x10 1x20
    alert_rule_test:
      - eval_time: 14m
        alertname: SlotbusKeepsFailing
        exp_alerts:
          - exp_labels: {instance: a, activity: updating a row, severity: warning}
            exp_annotations:
              summary: a keeps failing at updating a row. Report the traceback in its log.
