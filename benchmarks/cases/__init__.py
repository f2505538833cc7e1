"""What is timed: each module turns a named shape into a Case."""
