"""The front ends, which connect the guard to each training framework. No other code knows a framework."""
