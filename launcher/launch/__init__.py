"""From a validated config to running ranks: processes, signals and nodes."""
