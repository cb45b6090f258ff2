"""What every op shares: the choice of implementation, input checks, chip settings and registration."""
