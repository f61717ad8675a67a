"""The gateway's APIs: each turns a client's request into RequestParams, and the outputs into its own response."""
