# The `listen` address of every daemon. Prometheus notices a change without a restart.
- targets:
    - 127.0.0.1:9464
