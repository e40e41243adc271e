"""What clients and their daemon share: ids, frames and rings."""
