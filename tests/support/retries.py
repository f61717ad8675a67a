"""The service config that the docs recommend to gRPC clients."""

import json

RETRYING = json.dumps(
    {
        "methodConfig": [
            {
                "name": [{"service": "splitfire.v1.GatewayService"}],
                "retryPolicy": {
                    "maxAttempts": 5,
                    "initialBackoff": "0.2s",
                    "maxBackoff": "2s",
                    "backoffMultiplier": 2,
                    "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
                },
            }
        ]
    }
)
