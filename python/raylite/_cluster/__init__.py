"""What joins nodes into a cluster: addresses, tokens, links and the head."""
