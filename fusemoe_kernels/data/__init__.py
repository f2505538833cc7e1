"""From ragged records to tensors."""
