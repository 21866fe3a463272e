"""The parts of `bench`. Each prints its tables, and returns the targets that it missed."""
