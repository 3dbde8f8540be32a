"""This package holds the checks that run models. Start at `checks`, which chooses among them.

`logits` compares two checkpoints, `against_transformers` and `against_recording` compare one with other code, and
`kernels` compares the back ends. All of them run a model through `execution` and judge the results through
`comparison`.
"""
