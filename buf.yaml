version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENTS
breaking:
  use:
    - FILE
  ignore:
    # Only the ranks of one worker speak this, and they always run the same release.
    - protos/splitfire/v1/ranks.proto
