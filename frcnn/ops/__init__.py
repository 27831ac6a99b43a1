"""Fast forms of operations that have a plain reference in the tests."""
