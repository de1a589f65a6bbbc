# Scans in, results out, on one machine. Copy env.example to .env, fill it in, then: docker compose up --build -d
name: wsi-engine

x-engine: &engine
  image: wsi-engine:cpu
  pull_policy: never
  user: ${WSI_USER:-1000:1000}
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

# Every service sees a slide at the same path. A missing folder is an error, lest an unmounted share look empty.
x-folders: &folders
  - {type: bind, source: "${WSI_SCANS:?set it in .env}", target: /scans, read_only: true, bind: {create_host_path: false}}
  - {type: bind, source: "${WSI_RESULTS:?set it in .env}", target: /results, bind: {create_host_path: false}}

x-client: &client
  PREFECT_API_URL: http://server:4200/api
  PREFECT_API_AUTH_STRING: wsi:${WSI_PREFECT_PASSWORD:?set it in .env}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: prefect
      POSTGRES_PASSWORD: ${WSI_DATABASE_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    networks: [database]
    healthcheck:
      test: [CMD, pg_isready, --host, postgres, --port, "5432", --username, prefect]
      interval: 5s
      start_period: 60s

  server:
    <<: *engine
    # Only here: services that build one image side by side can fail with "already exists".
    build: {context: .., dockerfile: deploy/cpu.Dockerfile}
    pull_policy: build
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_SERVER_API_AUTH_STRING: wsi:${WSI_PREFECT_PASSWORD}
      PREFECT_SERVER_DATABASE_DRIVER: postgresql+asyncpg
      PREFECT_SERVER_DATABASE_HOST: postgres
      PREFECT_SERVER_DATABASE_PORT: "5432"
      PREFECT_SERVER_DATABASE_NAME: prefect
      PREFECT_SERVER_DATABASE_USER: prefect
      PREFECT_SERVER_DATABASE_PASSWORD: ${WSI_DATABASE_PASSWORD}
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE: prefect.server.concurrency.lease_storage.filesystem
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /tmp/ui
    ports: ["127.0.0.1:4200:4200"]
    networks: [default, database]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://server:4200/api/health', timeout=5)"]
      interval: 10s
      start_period: 180s

  register:
    <<: *engine
    restart: "no"
    command:
      - sh
      - -c
      - >-
        prefect --no-prompt work-pool create wsi --type process --overwrite &&
        prefect --no-prompt deploy --all --prefect-file /deploy/prefect.yaml
    environment: *client
    volumes: ["./prefect.yaml:/deploy/prefect.yaml:ro"]
    depends_on:
      server: {condition: service_healthy}

  worker:
    <<: *engine
    command: [prefect, worker, start, --pool, wsi, --limit, "2", --install-policy, never]
    environment:
      <<: *client
      PREFECT_WORKER_QUERY_SECONDS: "2"
    volumes: *folders
    networks: [default, dask]
    depends_on:
      register: {condition: service_completed_successfully}

  watcher:
    <<: *engine
    # Keep these options the same as the parameters in prefect.yaml.
    command: [wsi-engine, flows, watch, /scans, --output, /results, --model, breast, --settle, "${WSI_SETTLE:-30}",
              --scheduler, "tcp://dask-scheduler:8786"]
    environment: *client
    volumes: *folders
    depends_on:
      register: {condition: service_completed_successfully}

  dask-scheduler:
    <<: *engine
    command: [dask, scheduler, --host, dask-scheduler, --port, "8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    networks: [dask]

  dask-worker:
    <<: *engine
    command: [dask, worker, "tcp://dask-scheduler:8786", --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    volumes: *folders
    networks: [dask]
    depends_on: [dask-scheduler]

networks:
  database: {internal: true}
  dask: {internal: true}

volumes:
  database:
