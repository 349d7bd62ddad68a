"""Simulate the controller and the receiver against a known row."""
