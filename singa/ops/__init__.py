"""Checked operations on raw tensors, which `tensor`, `autograd` and `singa_wrap` share.

An argument called `what` is the name by which the program knows the operation, for errors.
"""
