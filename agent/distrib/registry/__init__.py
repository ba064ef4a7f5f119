"""Registers: named stores of messages, and the databases behind them."""
