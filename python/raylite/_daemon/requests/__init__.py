"""The handlers of clients' requests. `raylite._protocol.requests` says what each request means."""
