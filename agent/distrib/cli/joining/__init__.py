"""`distrib join`: from an installed package to a ready node."""
