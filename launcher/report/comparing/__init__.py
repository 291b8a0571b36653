"""What a set of runs says: the best settings, how sure that is, and a scaling law."""
