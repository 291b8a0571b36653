"""`doctor`: what a machine has installed, and short runs that prove that it trains correctly.

`checks/` runs in the command's own process, which imports no torch, so that no crash can take the
report with it. It asks rank processes to run the functions of `probes/`, and judges their answers.
"""
