"""What differs between the three databases."""
