"""The HTTP servers: metrics, health checks, the status page and the local control channel."""
