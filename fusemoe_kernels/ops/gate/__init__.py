"""Top-k gates and their balance losses.

T counts tokens, D their width, E the experts, k the choices of a token, and G the routers: gates
that have their own centroids and tokens, and share a call. Kernels number the tokens through all
routers, so a row is `router * T + token`.

    sum      [G * T, E]  a token and a centroid's terms (products, squares or absolute differences),
                         added over the width
    logit    [G * T, E]  the kind's function of the sum, over the temperature
    score    [G * T, E]  the softmax or sigmoid of the logits plus their noise
    ranks    [G * T, E]  expert -> its place among a token's choices, or k if it is not chosen
    indices  [G * T, k]  place -> expert, or -1 for a masked token: the inverse of `ranks`
    weights  [G * T, k]  the chosen scores, renormalized or not, times the scale
    factor   [G * T, E]  what multiplies a pair's direction (such as x - centroid) in the gradients
    group                consecutive experts, which `top_groups` admits or bars together; but in
                         the balance losses, the tokens of one router
    panel                the consecutive experts that a program or a task holds at a time
    split, part          one program's share of the width, and of the tokens

A kind of gate is defined in reference.py, gpu/kinds.py and csrc/cpu/gate/kinds.h.
"""
