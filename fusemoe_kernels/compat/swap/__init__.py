"""`accelerate`: finding the original classes in a model, checking them and swapping them."""
