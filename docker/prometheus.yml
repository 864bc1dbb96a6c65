scrape_configs:
  - job_name: joulewire
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/token
    static_configs:
      - targets: ["joulewire:8470"]
