"""Gates: each chooses experts for a token, and weighs them."""
