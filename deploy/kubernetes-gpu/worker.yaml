# A sharded worker needs a GPU for each rank.
- {op: replace, path: /spec/template/spec/containers/0/image, value: "registry.example.com/splitfire:0.1.0-cuda"}
- op: replace
  path: /spec/template/spec/containers/0/resources
  value:
    requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi} # twice the checkpoint, or more
    limits: {memory: 16Gi, nvidia.com/gpu: "1"}
# Empty counts as unset, so the pool takes the GPU's free memory.
- {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: SPLITFIRE_KV_CACHE_MEMORY, value: ""}}
# For NCCL.
- {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: shm, mountPath: /dev/shm}}
- {op: add, path: /spec/template/spec/volumes/-, value: {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}}
