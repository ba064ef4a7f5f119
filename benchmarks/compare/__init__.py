"""The same jobs on distrib and on its peers."""
