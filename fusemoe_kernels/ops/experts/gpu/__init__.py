"""The experts' Triton kernels. launchers.py says which of them a call runs.

T tokens each make K choices among E experts. An expert takes D inputs through UNITS hidden units to
OUT outputs. z is a row's Z pre-activations: one for each unit, or two with a gated activation.

The index arrays come from the RoutingPlan, and are int64:

    choices  [rows]    row -> its choice, `token * K + j`, or -1 if the row is unused
    slots    [T, K]    choice -> its row, or -1 if it has none
    offsets  [E + 1]   expert -> its first row
    counts   [E]       expert -> how many rows it uses, from that one on

Words:

    block    a range of indices that a program takes at once: BM rows, BU units, and so on
    tile     the numbers at a block of rows and a block of columns
    tiling   a kernel's block sizes and launch options (tilings.py)
    chunk    a run of one expert's rows; chunks are numbered across the experts (groups.py)
    part     one program's share of a sum, which a later kernel completes (parts.py)
    narrow   experts whose D and OUT each fit in one block

An argument whose shape starts with E may be a table of addresses instead (tables.py). A bias, or a
result that nobody wants, is None.
"""
