"""What every operation shares: the choice of backend, launching, and argument checks."""
