"""Weighted sums of terms, and their derivatives, as machine code written for those very terms.

`scheme` turns the terms into a list of operations, `table` lays out the numbers that they read,
`instructions` and `loop` write them as LLVM's IR, and `launch` compiles, keeps and runs that.
"""
