"""Connections between daemons, and ordered, exactly-once delivery over them."""
