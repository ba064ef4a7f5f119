"""Finds what is wrong with this machine's set-up, the register and the fleet. Repairs nothing."""
