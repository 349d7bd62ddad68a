"""Labelled image sets: splits, class tables and annotation formats."""
