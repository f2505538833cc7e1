"""The expert products.

T tokens of width D each make k choices among E experts. A choice that was not dropped has a row,
and each expert's rows lie together. The index arrays are int64, and come from the RoutingPlan:

    slots    [T, k]   choice -> its row, or -1 if it has none
    choices  [rows]   row -> its choice, `token * k + j`, or -1 if the row is unused
    offsets  [E + 1]  expert -> its first row
    counts   [E]      expert -> how many rows it uses, from that one on

`weights` [T, k] are the routing weights; an expert's own are `weight`, `w1` and `w2`. The
pre-activations are `x @ w1.T + b1`: one for each hidden unit, or two with a gated activation.

gpu/__init__.py and csrc/cpu/experts/kernels.h name the parts into which each backend cuts the work.
"""
