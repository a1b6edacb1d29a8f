"""A server's policies: health, QoS, tenants and rollouts. None of them knows about HTTP."""
