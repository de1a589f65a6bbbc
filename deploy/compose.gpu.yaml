# Adds a Dask worker that scores on a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up --build -d
services:
  dask-gpu-worker:
    extends: {file: compose.yaml, service: dask-worker}
    image: wsi-engine:gpu
    build: {context: .., dockerfile: deploy/gpu.Dockerfile}
    pull_policy: build
    command: [dask, worker, "tcp://dask-scheduler:8786", --no-dashboard, --dashboard-address, "127.0.0.1:0",
              --resources, GPU=1]
    # TensorRT's engines outlive the container. They are code, so they stay out of the results, which others may write.
    volumes: ["engines:/cache"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  engines:
