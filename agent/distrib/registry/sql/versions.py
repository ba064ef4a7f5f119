"""The versions of the schema."""

CURRENT = 2
#: The oldest that can be used, and the first with the table of purges.
OLDEST, WITH_PURGES = 1, 2
