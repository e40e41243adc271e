"""Layer 2: what raylite's processes say to each other, and the handshake between nodes."""
