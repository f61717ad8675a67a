# docker compose -f compose.yaml -f compose.gpu.yaml up --build
# Each role names its GPU, since Docker would give the first one to both.
services:
  prefill:
    image: splitfire-prefill:cuda
    build:
      target: cuda
    environment: &settings
      SPLITFIRE_GPU_MEMORY_UTILIZATION: # halve it if both roles name one GPU
    shm_size: 1gb # for NCCL
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${PREFILL_GPU:-0}"], capabilities: [gpu]}

  decode:
    image: splitfire-decode:cuda
    build:
      target: cuda
    environment: *settings
    shm_size: 1gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${DECODE_GPU:-1}"], capabilities: [gpu]}
