# For the services of compose.yaml. The rules expect the job `slotbus`, and tell pools by `pool`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: slotbus
    static_configs:
      - labels: {pool: slotbus}
        targets:
          - table:9400
          - allocator-1:9400
          - allocator-2:9400
          - gateway:9400
          - reporter-1:9400
          - reporter-2:9400
