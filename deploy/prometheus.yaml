scrape_configs:
  - job_name: triptych
    scrape_interval: 15s
    authorization: {credentials_file: /run/secrets/api-key}
    static_configs:
      - targets: ["engine:8000"]
