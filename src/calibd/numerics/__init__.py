"""Numerical routines shared by several packages."""
