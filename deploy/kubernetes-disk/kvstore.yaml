# A store's identity is on its volume, so a pod that comes back has the same share.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: splitfire-kvstore
spec:
  # KV reveals its prompts, and nothing would expire it on a volume that no store has.
  persistentVolumeClaimRetentionPolicy: {whenScaled: Delete, whenDeleted: Delete}
  template:
    spec:
      securityContext:
        fsGroupChangePolicy: OnRootMismatch # or each start would open every block to the group
      containers:
        - name: kvstore
          args: [kvstore, --kv-dir, /kv, --kv-dir-size, 28GiB]
          volumeMounts:
            - {name: kv, mountPath: /kv}
  volumeClaimTemplates:
    - metadata: {name: kv}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi} # keep it above --kv-dir-size
