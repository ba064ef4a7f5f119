"""A Django site with the usual middleware, for the tests of tracked pages."""
