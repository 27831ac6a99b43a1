"""Fast implementations of tensor operations. The tests compare each with a plain implementation."""
