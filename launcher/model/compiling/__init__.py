"""`train.compile`: each layer as one graph, once a trial has shown that it computes the same."""
