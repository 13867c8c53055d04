"""Runs inside CPython-on-Wasm. The host trusts none of it."""
