# docker compose -f compose.yaml -f compose.gpu.yaml up --build
# Each role names its GPU, since Docker would give the first one to both.
# If both name one GPU, halve SPLITFIRE_GPU_MEMORY_UTILIZATION.
services:
  prefill:
    image: splitfire-prefill:cuda
    build:
      target: cuda
    environment: &settings
      SPLITFIRE_DEVICE: ${SPLITFIRE_DEVICE:-cuda} # a variable that is listed but unset would lose the image's value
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
