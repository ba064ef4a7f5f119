"""A fleet under random faults, and a checker for what it promises."""
