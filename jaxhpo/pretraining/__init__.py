"""Collects the results of real fits, and trains the pretrained agent's weights on them."""
