# Every gateway reports the workers and stores behind it, so those are counted once with `max by (role, address)`.
groups:
  - name: splitfire
    rules:
      - alert: SplitfireGatewayDown
        expr: up{job="splitfire"} == 0 or absent(up{job="splitfire"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A gateway does not answer scrapes, or none is found.

      - alert: SplitfireCannotServe
        expr: splitfire_ready{role="gateway"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway {{ $labels.instance }} has no decode worker. Its /status says why."

      - alert: SplitfireServiceNotReady
        expr: min by (role, address) (splitfire_ready{role!="gateway"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} at {{ $labels.address }} is unreachable, refused or still loading."

      - alert: SplitfireRequestsFailing
        expr: |
          sum(rate(gen_ai_server_request_duration_seconds_count{error_type=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m]))
            / sum(rate(gen_ai_server_request_duration_seconds_count[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their own."

      - alert: SplitfireOverloaded
        expr: sum(rate(splitfire_rejected_requests_total[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep getting 429. Add workers to the role whose stages are busy.

      - alert: SplitfireQueueStanding
        expr: sum(min_over_time(splitfire_queued_requests{role="gateway"}[10m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue has not been empty for 15 minutes.

      - alert: SplitfireSlowFirstToken
        expr: histogram_quantile(0.95, sum by (le) (rate(gen_ai_server_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in 20 waits {{ $value | humanizeDuration }} or more for its first token."

      - alert: SplitfireKvPoolFull
        expr: max by (role, address) (splitfire_blocks_in_use / splitfire_blocks_total) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The KV pool at {{ $labels.address }} is full. Raise --kv-cache-memory, or add workers."

      - alert: SplitfireRepeatedFailovers
        expr: sum(increase(splitfire_failovers_total[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Workers keep dying or hanging under requests. The gateway's log names them.

      - alert: SplitfireRecomputing
        expr: |
          sum(max by (role, address) (rate(splitfire_tokens_recomputed_total[10m])))
            / sum(max by (role, address) (
                rate(splitfire_prompt_tokens_computed_total[10m]) + rate(splitfire_tokens_generated_total[10m])
              )) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the work is done twice. A KV pool or the store is too small, or the store is away.

      - alert: SplitfireDiskTierOff
        expr: max by (address) (splitfire_disk_off) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A store keeps no new blocks on disk. /status has the cause. Free some space, and restart it.
