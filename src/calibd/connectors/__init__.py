"""Sources of inputs and sinks of committed results."""
