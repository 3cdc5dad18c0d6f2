"""SB3's replay buffers as the storage of a replay collector."""
