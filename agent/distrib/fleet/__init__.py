"""A fleet, as a set of topics in a register."""
