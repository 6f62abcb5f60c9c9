global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each ensemble. The alerts expect its name to begin with "reweigh".
  - job_name: reweigh
    static_configs:
      - targets: ["worker-1:8000", "worker-2:8000"]
  # Its servers, if it has any, under that name with "-serve" added.
  - job_name: reweigh-serve
    static_configs:
      - targets: ["server:8080"]
