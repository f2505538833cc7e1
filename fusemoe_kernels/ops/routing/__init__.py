"""Top-k routing with a capacity: the plan, dispatch and combine.

T counts tokens, D their width, E the experts and k a token's choices. A choice is a (token, j)
pair, numbered `token * k + j`. A row is a place in the experts' input. -1 always means none.

    indices     [T, k]       choice -> the expert that it asks for
    order       [T]          position in the queue -> token
    fallback    [T, rounds]  token, round -> the expert that gets its first dropped choice
    assigned    [T, k]       choice -> the expert that took it; `plan.indices` in Python
    slots       [T, k]       choice -> its row
    choices     [rows]       row -> the choice in it: the inverse of `slots`
    counts      [E]          expert -> how many rows it owns
    offsets     [E + 1]      expert -> its first row
    rank                     how many choices an expert took before this one
    histograms  [blocks, E]  segment of the queue, expert -> how many of its entries ask for it
"""
