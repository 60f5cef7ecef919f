global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: tensorsift
    static_configs:
      - targets: ["server:9464"] # With the gpu profile, add "gpu:9464".
