"""What a node reports and can be asked: stalls, history, metrics and state queries."""
