"""Masked mTAND attention: one softmax for each channel."""
