"""`-m`: sweeps through Hydra's sweepers and launchers."""
