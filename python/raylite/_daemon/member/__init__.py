"""A node as a member of a cluster: joining, views of other nodes, bundles and draining."""
