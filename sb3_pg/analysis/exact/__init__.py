"""Exact returns and gradients of finite MDPs and linear-quadratic problems."""
