"""Gives a table's columns their meaning, whatever format they came from."""

from o2bjax.datasets.tables._table import read_table as read_table
