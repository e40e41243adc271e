"""The head's role: the cluster's tables, and the journal that stores them."""
