"""Wrappers of other libraries' private names, one module for each library. Read them when upgrading one."""
