"""SB3's side of training: the runner, callbacks, buffers and environment drivers."""
