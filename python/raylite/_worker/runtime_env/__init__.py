"""A node's side of runtime environments: the cache, installers and activation."""
