"""This package holds the checks that run models. Start at `checks`, which chooses among them.

`logits` compares two checkpoints, the `against_` modules compare one with other code, and `kernels` compares the back
ends. All of them run a model through `execution` and weigh the results through `comparison`. `outside` runs a
checkpoint's own code in another interpreter.
"""
