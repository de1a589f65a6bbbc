# Adds a Dask worker that scores on a GPU: docker compose -f compose.yaml -f compose.gpu.yaml up --build -d
services:
  dask-gpu-worker:
    extends: {file: compose.yaml, service: dask-worker}
    image: wsi-engine:gpu
    build: {dockerfile: deploy/gpu.Dockerfile}
    command: [dask, worker, "tcp://dask-scheduler:8786", --no-dashboard, --dashboard-address, "127.0.0.1:0",
              --resources, GPU=1]
    environment:
      WSI_ENGINE_CACHE: /results/.wsi-engine/cache  # TensorRT's engines outlive the container
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
