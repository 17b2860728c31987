"""Key names, temporary overrides, and wrappers of other libraries' private names."""
