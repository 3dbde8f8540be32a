"""This package holds the checks. Start at `bytes_first`, which settles what it can without torch.

`optimizer` and `written` compare bytes too. What must be run goes to `checks`, which chooses among the others:
`logits` compares two checkpoints, the `against_` modules compare one with other code, and `kernels` compares the back
ends. All of them run a model through `execution` and weigh the results through `comparison`. `outside` runs a
checkpoint's own code in another interpreter.
"""
