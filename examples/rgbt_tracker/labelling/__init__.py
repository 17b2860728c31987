"""Make model-labelled training sequences from aligned visible and thermal videos."""
