"""Files that need no config and no torch: the hub's, manifests, YAML, and atomic writes."""
